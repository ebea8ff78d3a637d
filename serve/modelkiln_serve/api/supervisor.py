"""Keeps one model's engine process alive, and routes requests to it and its events back."""

import asyncio
import itertools
import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln_serve.api.children import spawn
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.engines.base import ChatFormat
from modelkiln_serve.model.digest import Stamp, short_digest
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.worker.messages import (
    AnyRequest,
    Cancel,
    Crashed,
    Delta,
    EngineUpdate,
    LoadModel,
    Ready,
    RequestError,
    Submit,
    Unframer,
    frame,
)
from modelkiln_serve.worker.pinning import locate_version

log = logging.getLogger("modelkiln.serve")

# Receives a request's events: Deltas, one Encoded or Tokenized, or an ApiError.
Listener = Callable[[Any], None]

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 60.0
_TICK_SECONDS = 0.5


class _OpenRequest(NamedTuple):
    """A request that the engine has not finished, with the choices that are still running."""

    listener: Listener
    unfinished: set[int]
    held: ExitStack | None


class Supervisor:
    """The front's handle on one model's engine process."""

    def __init__(self, spec: ModelSpec, options: ServerOptions, metrics: Metrics) -> None:
        self.spec, self.name = spec, spec.names[0]
        self.failure: str | None = None
        """Why the last engine process ended. Cleared when a new one has produced a token."""
        self.stamp: Stamp | None = None
        """The stamp of the files that the engine has loaded."""
        self.holds_name = False
        """Whether this version takes the name's requests. In a swap, only that one sets gauges."""
        self.load_finished = asyncio.Event()
        """Set once the model has answered, or has failed to load."""
        self._options, self._metrics = options, metrics
        self._chat_format: ChatFormat | None = None
        self.available_since: float | None = None
        self._input: asyncio.StreamWriter | None = None
        self._request_ids = itertools.count()
        self._requests: dict[int, _OpenRequest] = {}
        metrics.add_model(self.name)

    @property
    def available(self) -> bool:
        return self.available_since is not None

    def require_available(self) -> ChatFormat:
        """Returns the model's chat format, or raises a 503 if its engine is not up."""
        if not self.available or self._chat_format is None:
            state = f"is not available: {self.failure}" if self.failure else "is still loading"
            raise ApiError(503, f"The model {self.name} {state}.", code="model_unavailable")
        return self._chat_format

    def submit(
        self,
        request: AnyRequest,
        listener: Listener,
        held: ExitStack | None = None,
    ) -> int:
        """Sends a request to the engine and returns its id, or raises a 429 if the queue is full.

        `listener` gets deltas until every choice has finished, or else one error. `held` is closed
        once the engine's part is over, however slowly the client then reads.
        """
        self.require_available()
        taken = sum(len(entry.unfinished) for entry in self._requests.values())
        room = self.spec.serving.parallel + self._options.max_queue
        # An idle model takes any request, since no wait would make more room for it.
        if taken and taken + request.choices > room:
            message = f"The queue of {self.name} is full: it holds {taken} of {room}. Try again."
            raise ApiError(429, message, code="queue_full")
        request_id = next(self._request_ids)
        self._requests[request_id] = _OpenRequest(listener, set(range(request.choices)), held)
        self._send(Submit(request_id, request))
        return request_id

    def cancel(self, request_id: int) -> None:
        """Cancels a request in the engine, unless it is over."""
        if request_id in self._requests:
            self._forget(request_id)
            self._send(Cancel(request_id))

    def _forget(self, request_id: int) -> None:
        if held := self._requests.pop(request_id).held:
            held.close()

    def fail_requests(self, message: str, code: str) -> None:
        for request_id, entry in list(self._requests.items()):
            self.cancel(request_id)
            entry.listener(ApiError(503, message, code=code))

    async def run(self) -> None:
        """Runs the engine process, and restarts it with backoff. Cancelling this ends it."""
        backoff = FIRST_BACKOFF_SECONDS
        try:
            while True:
                if (seconds := await self._run_process()) is None:
                    log.info("%s was moved while it loaded, so it loads again", self.name)
                    continue
                if seconds > LONGEST_BACKOFF_SECONDS:
                    backoff = FIRST_BACKOFF_SECONDS
                again = f"; starting it again in {backoff:g} s" if self.holds_name else ""
                log.error("%s failed: %s%s", self.name, self.failure, again)
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, LONGEST_BACKOFF_SECONDS)
                self._metrics.restarts.labels(self.name).inc()
        finally:
            self.available_since = self._input = None
            self.load_finished.clear()
            self.set_gauges(EngineUpdate())

    def set_gauges(self, update: EngineUpdate) -> None:
        """Sets the model's gauges, if this version holds the name."""
        if self.holds_name:
            self._metrics.set_gauges(self.name, update, self.available)

    async def _run_process(self) -> float | None:
        """Runs one engine process, and returns the seconds that it was available.

        None means that an export or a rollback moved its files under it, which is no failure.
        """
        place = await asyncio.to_thread(_location_stamp, self.spec)
        try:
            process = await spawn("loop")
        except OSError as error:
            self._become_unavailable(f"the engine process cannot be started: {error}")
            return 0
        try:
            self._input = process.stdin
            options = self._options
            settings = (
                options.threads,
                options.stream_interval,
                self.stamp,
                options.prepare_timeout,
                options.speculate == "auto",
            )
            is_shared = options.prompt_cache == "shared"
            spec = self.spec.model_copy(
                update={"repeatable": options.repeatable, "shares_cache": is_shared}
            )
            self._send(LoadModel(spec, *settings))
            reason = await self._listen(process)
            since = self.available_since
            if not since and place != await asyncio.to_thread(_location_stamp, self.spec):
                return None
            self._become_unavailable(reason)
            return time.monotonic() - since if since else 0
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _listen(self, process: asyncio.subprocess.Process) -> str:
        """Dispatches the engine's messages until it exits, crashes or hangs, and returns why."""
        assert process.stdout is not None
        unframer, options, silence = Unframer(), self._options, 0.0
        while True:
            patience = options.hang_timeout if self.available else options.load_timeout
            if silence > patience:
                setting = "hang_timeout" if self.available else "load_timeout"
                return f"the engine gave no sign of life for {patience:g} s (serve.{setting})"
            try:
                async with asyncio.timeout(_TICK_SECONDS):
                    chunk = await process.stdout.read(2**20)
                    if not chunk:
                        return _describe_exit(await process.wait())
            except TimeoutError:
                # Counted in ticks, so that a stall of the front itself is only one of them.
                silence += _TICK_SECONDS
                continue
            silence = 0
            for message in unframer.feed(chunk):
                if isinstance(message, Crashed):
                    return message.reason
                if isinstance(message, Ready):
                    self._become_available(message, process.pid)
                else:
                    self._dispatch(message)

    def _become_available(self, ready: Ready, pid: int) -> None:
        self._chat_format, self.failure = ready.chat_format, None
        self.available_since = time.monotonic()
        self.spec, self.stamp = self.spec.model_copy(update={"digest": ready.digest}), ready.stamp
        self.load_finished.set()
        self.set_gauges(EngineUpdate())
        serving = self.spec.serving
        log.info(
            "%s is available on %s: digest %s, context %d, parallel %d, engine process %d",
            *(self.name, self.spec.device, short_digest(ready.digest or "")),
            *(serving.context, serving.parallel, pid),
        )

    def _become_unavailable(self, reason: str) -> None:
        self.failure, self.available_since, self._input = reason, None, None
        self.load_finished.set()
        self.set_gauges(EngineUpdate())
        self.fail_requests(f"The engine of {self.name} failed: {reason}.", "engine_failed")

    def _dispatch(self, update: EngineUpdate) -> None:
        """Records an update's metrics, and passes each event to its request's listener."""
        self._metrics.count(self.name, update)
        self.set_gauges(update)
        for event in update.events:
            entry = self._requests.get(event.request_id)
            if entry is None:
                continue
            if isinstance(event, RequestError):
                entry.unfinished.clear()
                entry.listener(ApiError(event.status, event.message, event.param, event.code))
            else:
                if not isinstance(event, Delta):
                    entry.unfinished.clear()
                elif event.finish_reason:
                    entry.unfinished.discard(event.choice)
                entry.listener(event)
            if not entry.unfinished:
                self._forget(event.request_id)

    def _send(self, message: object) -> None:
        if self._input is not None and not self._input.is_closing():
            self._input.write(frame(message))


def _location_stamp(spec: ModelSpec) -> tuple[Path, int] | None:
    """Returns an artifact's path and its folder's change time, to detect a move during a load.

    The time also shows a folder that was moved away and back.
    """
    if spec.artifact and (path := (found := locate_version(spec)) and found.path):
        with suppress(OSError):
            return path, (path if path.is_dir() else path.parent).stat().st_ctime_ns
    return None


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the engine process exited with code {code}"
    hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"the engine process was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
