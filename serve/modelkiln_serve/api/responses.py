"""One request's life on one HTTP connection."""

import asyncio
import time

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from modelkiln_serve.api.access import AccessRecord
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.openai.replies import Reply
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.api.wire import END_OF_STREAM, json_response, stream_event
from modelkiln_serve.model.digest import short_digest
from modelkiln_serve.worker.messages import Delta, Encoded, EncoderRequest

CLIENT_GONE = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def encode(supervisor: Supervisor, request: EncoderRequest, receive: Receive) -> Encoded:
    """An encoder's request has one event. A hang-up cancels it."""
    events: asyncio.Queue[Encoded | ApiError] = asyncio.Queue()

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        events.put_nowait(ApiError(CLIENT_GONE, "The client hung up."))

    request_id = supervisor.submit(request, events.put_nowait)
    watcher = asyncio.create_task(watch())
    try:
        event = await events.get()
    finally:
        watcher.cancel()
        supervisor.cancel(request_id)
    if isinstance(event, ApiError):
        raise event
    return event


class GenerationResponse(Response):
    """Sends no status before the first token, so that what fails early has its own status.

    The engine never waits for the client: what a slow reader has not taken gathers here, and is
    bounded by the length of the reply.
    """

    def __init__(
        self, supervisor: Supervisor, reply: Reply, record: AccessRecord, client_timeout: float
    ) -> None:
        super().__init__()
        self._supervisor, self._reply, self._record = supervisor, reply, record
        self._client_timeout = client_timeout
        reply.head["system_fingerprint"] = short_digest(supervisor.spec.digest or "")
        self._deltas: list[Delta] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record.reply = self._reply
        request_id = self._supervisor.submit(self._reply.request, self._on_event)
        watcher = asyncio.create_task(self._watch(receive, request_id))
        try:
            if self._reply.request.stream:
                await self._stream(send)
            else:
                await json_response(await self._gather())(scope, receive, send)
        except ApiError as error:
            if not self._streaming:
                raise
            self._record.error = error
            if error.status != CLIENT_GONE:
                await self._write(send, stream_event(error.body()), last=True)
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
        while (await receive())["type"] != "http.disconnect":
            pass
        self._supervisor.cancel(request_id)
        self._on_event(ApiError(CLIENT_GONE, "The client hung up."))

    async def _next_deltas(self) -> list[Delta]:
        await self._news.wait()
        self._news.clear()
        if self._error:
            raise self._error
        deltas, self._deltas = self._deltas, []
        self._reply.latest |= {delta.choice: delta for delta in deltas}
        return deltas

    async def _gather(self) -> dict[str, object]:
        deltas = []
        while not self._reply.finished:
            deltas += await self._next_deltas()
        return self._reply.whole(deltas)

    async def _stream(self, send: Send) -> None:
        while not self._reply.finished:
            data = b"".join(map(stream_event, self._reply.chunks(await self._next_deltas())))
            if not self._streaming:
                self._streaming = True
                start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                await send(start)
            if self._reply.finished:
                await self._write(send, data + END_OF_STREAM, last=True)
            elif data:
                await self._write(send, data, last=False)

    async def _write(self, send: Send, data: bytes, *, last: bool) -> None:
        message: Message = {"type": "http.response.body", "body": data, "more_body": not last}
        try:
            async with asyncio.timeout(self._client_timeout):
                await send(message)
        except TimeoutError:
            raise ApiError(CLIENT_GONE, "The client stopped reading.") from None
