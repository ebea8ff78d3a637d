"""Submits a request to its engine and sends the reply, or cancels it if the client hangs up."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from modelkiln_serve.api.access import AccessRecord
from modelkiln_serve.api.errors import CLIENT_GONE, ApiError, hung_up
from modelkiln_serve.api.reply import Reply, StreamableReply
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.api.wire import json_response, large_json_response
from modelkiln_serve.model.digest import short_digest
from modelkiln_serve.worker.messages import Delta, EncoderRequest, TokenizerRequest

_MANY_LOGPROBS = 1000
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


T = TypeVar("T")


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def unless_hung_up(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Awaits `work`, or cancels it and raises if the client disconnects first."""
    task, watcher = asyncio.create_task(work), asyncio.create_task(_wait_for_hang_up(receive))
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise hung_up()
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


async def await_single_answer(
    supervisor: Supervisor, request: EncoderRequest | TokenizerRequest, receive: Receive
) -> Any:
    """Submits a request that has a single answer, and returns that. A hang-up cancels it."""
    events: asyncio.Queue[Any] = asyncio.Queue()
    request_id = supervisor.submit(request, events.put_nowait)
    try:
        event = await unless_hung_up(events.get(), receive)
    finally:
        supervisor.cancel(request_id)
    if isinstance(event, ApiError):
        raise event
    return event


class GenerationResponse(Response):
    """Submits a generation request, and sends its reply as a stream or as one document.

    No status is sent before the first token, so an early failure gets its own status. The engine
    never waits for the client: what a slow reader has not taken gathers here, and is bounded by the
    length of the reply.
    """

    def __init__(
        self, supervisor: Supervisor, reply: Reply, record: AccessRecord, client_timeout: float
    ) -> None:
        super().__init__()
        self._supervisor, self._reply, self._record = supervisor, reply, record
        self._client_timeout = client_timeout
        reply.fingerprint = short_digest(supervisor.spec.digest or "")
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record.reply = self._reply
        request_id = self._supervisor.submit(self._reply.request, self._on_event, self._record.held)
        watcher = asyncio.create_task(self._watch(receive, request_id))
        try:
            if self._reply.request.stream and isinstance(self._reply, StreamableReply):
                await self._stream(self._reply, send)
            else:
                await (await self._gather())(scope, receive, send)
        finally:
            watcher.cancel()
            self._supervisor.cancel(request_id)

    def _on_event(self, event: Delta | ApiError) -> None:
        if isinstance(event, ApiError):
            self._error = self._error or event
        else:
            self._record.first_token = self._record.first_token or time.monotonic()
            self._deltas.append(event)
        self._news.set()

    async def _watch(self, receive: Receive, request_id: int) -> None:
        await _wait_for_hang_up(receive)
        self._supervisor.cancel(request_id)
        self._on_event(hung_up())

    async def _next_deltas(self) -> list[Delta]:
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        deltas, self._deltas = self._deltas, []
        self._reply.latest |= {delta.choice: delta for delta in deltas}
        return deltas

    async def _gather(self) -> Response:
        deltas: list[Delta] = []
        while not self._reply.finished:
            deltas += await self._next_deltas()

        if sum(len(delta.logprobs) for delta in deltas) > _MANY_LOGPROBS:
            return await asyncio.to_thread(lambda: large_json_response(self._reply.whole(deltas)))
        return json_response(self._reply.whole(deltas))

    async def _stream(self, reply: StreamableReply, send: Send) -> None:
        data = reply.stream(await self._next_deltas())
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while not reply.finished:
                if data:
                    await self._write(send, data, last=False)
                data = reply.stream(await self._next_deltas())
            await self._write(send, data, last=True)
        except ApiError as error:
            self._record.error = error
            if error.status != CLIENT_GONE:
                await self._write(send, reply.failure(error), last=True)

    async def _write(self, send: Send, data: bytes, *, last: bool) -> None:
        message: Message = {"type": "http.response.body", "body": data, "more_body": not last}
        try:
            async with asyncio.timeout(self._client_timeout):
                await send(message)
        except TimeoutError:
            raise ApiError(CLIENT_GONE, "The client stopped reading.") from None
