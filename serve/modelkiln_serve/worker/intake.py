"""Prepares long prompts and schemas on other threads, so that no decode step waits for them."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from modelkiln_serve.worker.messages import EngineRequest, RequestError, TokenizerRequest
from modelkiln_serve.worker.preparing import SLICE_CHARACTERS, size_of
from modelkiln_serve.worker.scheduler import Scheduler

_THREADS = 2


class _Waiting(NamedTuple):
    """A request that is being prepared on a thread."""

    work: Future[Any]
    hand_over: Callable[[Callable[[], Any]], None]
    """Passes the request to the scheduler. It takes a function that returns the work's result."""
    deadline: float


class Intake:
    """Passes requests to the scheduler: small ones at once, others once a thread prepared them."""

    def __init__(self, scheduler: Scheduler, seconds: float, wake: Callable[[], None]) -> None:
        self._scheduler, self._seconds, self._wake = scheduler, seconds, wake
        # A schema can take a thousand times as long as a text, so each kind has its own queue.
        self._texts, self._schemas = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)
        self._waiting: dict[int, _Waiting] = {}

    def submit(self, request_id: int, request: EngineRequest | TokenizerRequest) -> None:
        scheduler = self._scheduler
        if isinstance(request, TokenizerRequest):
            work = self._texts.submit(scheduler.tokenize, request_id, request)
            self._wait(request_id, work, partial(scheduler.answer, request_id))
            return
        has_schema = request.sampling.json_schema is not None
        size = sum(map(size_of, request.prompts)) + len(request.prediction)
        # On OpenVINO, the first request of either kind loads the model a second time.
        may_load = request.sampling.scores_prompt or request.sampling.repetition_penalty != 1
        if not (has_schema or may_load) and size <= SLICE_CHARACTERS:
            # That takes a millisecond or two, and a thread would cost it a step.
            scheduler.submit(request_id, request)
            return
        threads = self._schemas if has_schema else self._texts
        prepared = threads.submit(scheduler.prepare, request)
        self._wait(request_id, prepared, partial(scheduler.submit, request_id, request))

    def _wait(self, request_id: int, work: Future[Any], hand_over: Callable[[Any], None]) -> None:
        work.add_done_callback(lambda _: self._wake())
        self._waiting[request_id] = _Waiting(work, hand_over, time.monotonic() + self._seconds)

    def cancel(self, request_id: int) -> None:
        if waiting := self._waiting.pop(request_id, None):
            waiting.work.cancel()
        self._scheduler.cancel(request_id)

    def hand_over(self) -> None:
        """Queues the requests that are ready, and refuses those whose time is up."""
        for request_id, (work, hand_over, deadline) in list(self._waiting.items()):
            if work.done():
                del self._waiting[request_id]
                hand_over(work.result)
            elif time.monotonic() > deadline:
                message = (
                    f"The prompt and its JSON schema were not ready within {self._seconds:g} s "
                    "(serve.prepare_timeout). Simplify the schema, or try again."
                )
                self.cancel(request_id)
                self._scheduler.fail(RequestError(request_id, 503, message, code="prepare_timeout"))
