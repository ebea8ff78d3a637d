"""Admits choices to the engine in order of arrival, and collects what it produces."""

import itertools
import secrets
from dataclasses import replace

from modelkiln_serve.engines.base import Engine, Failure, RefusedError
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.choice import Choice
from modelkiln_serve.worker.messages import EngineRequest, EngineUpdate, RequestError
from modelkiln_serve.worker.prompts import check_token_ids, prompt_ids

_SEEDS = 2**32


class Scheduler:
    def __init__(self, engine: Engine, serving: Serving) -> None:
        self._engine, self._serving = engine, serving
        self._sequence_ids = itertools.count()
        self._queued: list[Choice] = []
        self._running: dict[int, Choice] = {}
        self._update = EngineUpdate()
        self._unreported: dict[Choice, None] = {}
        self.urgent = False
        """Whether the report holds something that must not wait: a first or last token."""

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queued)

    @property
    def waiting_streams(self) -> int:
        return len(self._unreported)

    def submit(self, request_id: int, request: EngineRequest) -> None:
        try:
            self._queued += self._choices(request_id, request)
        except RefusedError as error:
            self._fail(RequestError(request_id, 400, str(error), error.param, error.code))
        except Exception as error:
            self._fail(RequestError.unreadable(request_id, error))

    def cancel(self, request_id: int) -> None:
        self._queued = [choice for choice in self._queued if choice.request_id != request_id]
        for sequence, choice in list(self._running.items()):
            if choice.request_id == request_id:
                self._unreported.pop(choice, None)
                self._release(sequence)
        self.urgent = True

    def step(self) -> None:
        self._admit()
        produced = 0
        for event in self._engine.step():
            choice = self._running.get(event.sequence)
            if choice is None:
                continue
            if isinstance(event, Failure):
                message = f"The engine could not finish the reply: {event.message}."
                self._fail(RequestError(choice.request_id, 500, message, code="generation_failed"))
                continue
            produced += 1
            choice.add(event)
            if choice.generated == 1:
                choice.cached_tokens = self._engine.cached_tokens(event.sequence)
            if choice.generated == 1 or choice.finish_reason:
                self.urgent = True
            if choice.generated == 1 or choice.finish_reason or choice.request.stream:
                self._unreported[choice] = None
            if choice.finish_reason:
                self._release(event.sequence)
        if produced:
            self._update.batch_sizes.append(produced)

    def take_update(self) -> EngineUpdate:
        update, self._update = self._update, EngineUpdate()
        update.events += [choice.take_delta() for choice in self._unreported]
        update.running, update.queued = len(self._running), len(self._queued)
        update.kv_usage = self._engine.kv_usage()
        self._unreported, self.urgent = {}, False
        return update

    def _choices(self, request_id: int, request: EngineRequest) -> list[Choice]:
        engine, context = self._engine, self._serving.context
        prompts = [prompt_ids(one, engine, context, chat=request.chat) for one in request.prompts]
        check_token_ids(list(request.sampling.logit_bias), engine.tokenizer, "logit_bias")
        engine.check(request.sampling)
        seed = secrets.randbelow(_SEEDS) if request.sampling.seed is None else request.sampling.seed
        limit = request.max_tokens or self._serving.max_tokens or context
        choices = []
        for index in range(request.choices):
            prompt = prompts[index // request.n]
            sampling = replace(request.sampling, seed=(seed + index) % _SEEDS)
            max_tokens = min(limit, context - len(prompt))
            choices.append(Choice(engine, request_id, request, index, prompt, sampling, max_tokens))
        return choices

    def _admit(self) -> None:
        while self._queued and self._engine.has_room():
            choice, sequence = self._queued.pop(0), next(self._sequence_ids)
            try:
                self._engine.start(sequence, choice.prompt, choice.sampling, choice.max_tokens)
                self._running[sequence] = choice
            except RefusedError as error:
                self._fail(
                    RequestError(choice.request_id, 400, str(error), error.param, error.code)
                )

    def _release(self, sequence: int) -> None:
        del self._running[sequence]
        self._engine.release(sequence)

    def _fail(self, error: RequestError) -> None:
        self.cancel(error.request_id)
        self._update.events.append(error)
