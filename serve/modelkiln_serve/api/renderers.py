"""Keeps a pool of `worker/renderer.py` processes, for chat templates and schema checks."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar, cast

from modelkiln_serve.api.children import spawn
from modelkiln_serve.api.errors import ApiError, hung_up
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.worker.messages import Unframer, frame

log = logging.getLogger("modelkiln.serve")

P = ParamSpec("P")
R = TypeVar("R")

_MOST_PROCESSES, _MOST_WAITING = 3, 512
# In seconds. A usual job takes a millisecond, and starting a process a few hundred of them.
_SLOW, _VERY_SLOW = 0.25, 2
_BASE_MEMORY = 96 * 2**20


def _refusal(cause: str) -> ApiError:
    message = f"The chat template or the JSON schema {cause} for this request."
    return ApiError(400, message, code="too_costly")


class _Renderer:
    """The front's handle on one renderer process."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process, self._unframer = process, Unframer()
        self.busy_since: float | None = None
        self.ended: ApiError | None = None

    @property
    def busy_seconds(self) -> float:
        return time.monotonic() - self.busy_since if self.busy_since else 0

    async def ask(self, message: object) -> Any:
        """Sends a message and returns the answer, or an ApiError if the process has ended."""
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(frame(message))
        while chunk := await self.process.stdout.read(2**20):
            for answer in self._unframer.feed(chunk):
                return answer
        self.end(_refusal("needs too much memory"))
        return self.ended

    def end(self, reason: ApiError) -> None:
        self.ended = self.ended or reason
        with suppress(ProcessLookupError):
            self.process.kill()


class Renderers:
    """Runs jobs in renderer processes: in one, until a slow job keeps others waiting."""

    def __init__(self, options: ServerOptions) -> None:
        self._seconds, self._memory = options.template_timeout, _BASE_MEMORY + 4 * options.max_body
        self._all: set[_Renderer] = set()
        self._idle: asyncio.Queue[_Renderer | ApiError] = asyncio.Queue()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._starting, self._waiting = False, 0
        self._closed: ApiError | None = None

    def start_one(self) -> None:
        if not self._starting and not self._closed:
            self._starting = True
            self._in_background(self._start())

    def close(self) -> None:
        self._closed = ApiError(503, "The server is shutting down.", code="shutting_down")
        for renderer in self._all:
            renderer.end(self._closed)

    async def stop(self) -> None:
        self.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def run(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls a function in a renderer process, under limits on its time and memory."""
        renderer = await self._take()
        renderer.busy_since = time.monotonic()
        job = self._in_background(self._work(renderer, partial(function, *args, **kwargs)))
        try:
            outcome = await asyncio.shield(job)
        except asyncio.CancelledError:
            # A usual job ends by itself, which saves starting another process.
            timer = asyncio.get_running_loop().call_later(_SLOW, renderer.end, hung_up())
            job.add_done_callback(lambda _: timer.cancel())
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return cast(R, outcome)

    async def _take(self) -> _Renderer:
        """Waits for an idle process, and makes room whenever the wait is long."""
        if self._waiting >= _MOST_WAITING:
            raise ApiError(
                429, "Too many prompts wait to be rendered. Try again.", code="queue_full"
            )
        self._waiting += 1
        try:
            while not self._closed:
                if not self._all:
                    self.start_one()
                try:
                    async with asyncio.timeout(_SLOW):
                        found = await self._idle.get()
                except TimeoutError:
                    self._make_room()
                    continue
                if isinstance(found, ApiError):
                    raise found
                if found in self._all:
                    return found
            raise self._closed
        finally:
            self._waiting -= 1

    def _make_room(self) -> None:
        """Starts another process if all have slow jobs, or at the limit kills the slowest job."""
        if any(renderer.busy_seconds < _SLOW for renderer in self._all):
            return
        if len(self._all) < _MOST_PROCESSES:
            self.start_one()
        elif (
            slowest := max(self._all, key=lambda one: one.busy_seconds)
        ).busy_seconds > _VERY_SLOW:
            message = "This prompt is slow to render, and others were waiting. Try again."
            slowest.end(ApiError(429, message, code="queue_full"))

    async def _work(self, renderer: _Renderer, job: Callable[[], Any]) -> Any:
        """Runs one job under the timeout. The process is then reused, unless another is idle."""
        late = _refusal(f"takes over {self._seconds:g} s (serve.template_timeout)")
        timer = asyncio.get_running_loop().call_later(self._seconds, renderer.end, late)
        try:
            outcome = await renderer.ask(job)
        except RecursionError:
            outcome = _refusal("is nested too deeply")
        timer.cancel()
        renderer.busy_since = None
        if renderer.ended or (len(self._all) > 1 and not self._idle.empty()):
            renderer.end(late)
            self._all.discard(renderer)
        else:
            self._idle.put_nowait(renderer)
        return outcome

    async def _start(self) -> None:
        try:
            renderer = _Renderer(await spawn("renderer"))
            self._all.add(renderer)
            self._in_background(self._forget_once_ended(renderer))
            if self._closed:
                renderer.end(self._closed)
            await renderer.ask(self._memory)
            if renderer.ended and not self._closed:
                raise OSError("it ended at once")
            self._idle.put_nowait(renderer)
        except OSError as error:
            log.error("No process to render prompts can be started: %s", error)
            if self._waiting:
                self._idle.put_nowait(ApiError(503, f"No renderer can be started: {error}."))
        finally:
            self._starting = False

    async def _forget_once_ended(self, renderer: _Renderer) -> None:
        await renderer.process.wait()
        self._all.discard(renderer)

    def _in_background(self, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
