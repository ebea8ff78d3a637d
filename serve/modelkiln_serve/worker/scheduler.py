"""Admits choices to the engine in order of arrival, and collects what it produces."""

import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from modelkiln_serve.engines.base import EVERYONE, Engine, Failure, RefusedError
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.choice import Choice
from modelkiln_serve.worker.messages import (
    Delta,
    EngineRequest,
    EngineUpdate,
    RequestError,
    Tokenized,
    TokenizerRequest,
)
from modelkiln_serve.worker.preparing import Prepared, check_token_ids, checked_ids, prepare

_SEEDS = 2**32
# A prompt's log-probabilities stay in memory until it is answered, at some hundred bytes each.
_MOST_PROMPT_SCORES = 2**19


class Scheduler:
    """Queues the choices of all requests, and steps the engine with those that it has room for."""

    def __init__(self, engine: Engine, serving: Serving, shares_cache: bool = False) -> None:
        self._engine, self._serving, self._shares_cache = engine, serving, shares_cache
        self._sequence_ids = itertools.count()
        self._queued: list[Choice] = []
        self._running: dict[int, Choice] = {}
        self._update = EngineUpdate()
        self._unreported: dict[Choice, None] = {}
        self.urgent = False
        """Whether the next update must go out at once, as for a first or last token."""

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queued)

    @property
    def waiting_streams(self) -> int:
        return len(self._unreported)

    def prepare(self, request: EngineRequest) -> Prepared:
        return prepare(request, self._engine, self._serving.context)

    def submit(
        self,
        request_id: int,
        request: EngineRequest,
        prepared: Callable[[], Prepared] | None = None,
    ) -> None:
        """Queues a request's choices, or reports its error in the next update.

        `prepared` returns or raises the outcome of `prepare`, if that ran on another thread.
        """
        with self._failing(request_id):
            self._queue(request_id, request, prepared() if prepared else self.prepare(request))

    def tokenize(self, request_id: int, request: TokenizerRequest) -> Tokenized:
        """Encodes or decodes a request's content. Any thread may call it."""
        tokenizer, content = self._engine.tokenizer, request.content
        if isinstance(content, list):
            check_token_ids(content, tokenizer, "tokens")
            return Tokenized(request_id, [], tokenizer.decode(content))
        return Tokenized(request_id, tokenizer.encode(content, add_special=request.add_special), "")

    def answer(self, request_id: int, tokenized: Callable[[], Tokenized]) -> None:
        """Puts the outcome of `tokenize`, which ran on another thread, into the next update."""
        with self._failing(request_id):
            self._update.events.append(tokenized())
            self.urgent = True

    @contextmanager
    def _failing(self, request_id: int) -> Iterator[None]:
        """Turns an exception in the block into an error for this request alone."""
        try:
            yield
        except RefusedError as error:
            self.fail(RequestError(request_id, 400, str(error), error.param, error.code))
        except Exception as error:
            self.fail(RequestError.unreadable(request_id, error))

    def fail(self, error: RequestError) -> None:
        self.cancel(error.request_id)
        self._update.events.append(error)

    def cancel(self, request_id: int) -> None:
        self._queued = [choice for choice in self._queued if choice.request_id != request_id]
        for sequence, choice in list(self._running.items()):
            if choice.request_id == request_id:
                self._unreported.pop(choice, None)
                self._release(sequence)
        self.urgent = True

    def step(self) -> None:
        """Admits queued choices, runs one engine step, and gives each new token to its choice."""
        self._admit()
        produced: Counter[int] = Counter()
        for event in self._engine.step():
            choice = self._running.get(event.sequence)
            if choice is None:
                continue
            if isinstance(event, Failure):
                self.fail(_failed(choice.request_id, event))
                continue
            produced[event.sequence] += 1
            if first := not choice.started:
                choice.cached_tokens = self._engine.cached_tokens(event.sequence)
                if choice.sampling.scores_prompt:
                    choice.score_prompt(self._engine.prompt_scores(event.sequence))
            choice.add(event)
            self.urgent |= first or bool(choice.finish_reason)
            if first or choice.finish_reason or choice.request.stream:
                self._unreported[choice] = None
            if choice.finish_reason or choice.starts_again:
                self._release(event.sequence)
                if not choice.finish_reason:
                    self._queued.insert(0, choice)
        if produced:
            self._update.batch_sizes.append(len(produced))
            self._update.accepted += produced.total() - len(produced)
        self._update.drafted += self._engine.drafted

    def take_update(self) -> EngineUpdate:
        """Returns the events and counts since the last call, for the front."""
        update, self._update = self._update, EngineUpdate()
        update.events += [choice.take_delta() for choice in self._unreported]
        update.running, update.queued = len(self._running), len(self._queued)
        update.kv_usage = self._engine.kv_usage()
        self._unreported, self.urgent = {}, False
        return update

    def _queue(self, request_id: int, request: EngineRequest, prepared: Prepared) -> None:
        engine, context = self._engine, self._serving.context
        prompts = [
            one if isinstance(one, list) else checked_ids(one, request, engine, context)
            for one in prepared.prompts
        ]
        if request.counts_only:
            count = prepared.estimate or len(prompts[0])
            self._update.events.append(Delta(request_id, 0, "", [], count, None, 0, "stop"))
            self.urgent = True
            return
        _require_few_scores(request, prompts)
        seed = secrets.randbelow(_SEEDS) if request.sampling.seed is None else request.sampling.seed
        usual = self._serving.max_tokens or context
        limits = (usual if request.max_tokens is None else request.max_tokens, context)
        cache = request.sampling.cache._replace(request=next(self._sequence_ids))
        if self._shares_cache and cache.key is None:
            cache = cache._replace(key=EVERYONE)
        for index in range(request.choices):
            prompt = prompts[index // request.n]
            sampling = replace(prepared.sampling, seed=(seed + index) % _SEEDS, cache=cache)
            choice = Choice(engine, request_id, request, index, prompt, sampling, *limits)
            if prepared.echoes:
                choice.echo = prepared.echoes[index // request.n]
            self._queued.append(choice)

    def _admit(self) -> None:
        while self._queued and self._engine.has_room():
            choice, sequence = self._queued.pop(0), next(self._sequence_ids)
            try:
                self._engine.start(
                    sequence, choice.prompt, choice.sampling, choice.tokens_left or 1
                )
                self._running[sequence] = choice
            except RefusedError as error:
                self.fail(RequestError(choice.request_id, 400, str(error), error.param, error.code))

    def _release(self, sequence: int) -> None:
        del self._running[sequence]
        self._engine.release(sequence)


def _require_few_scores(request: EngineRequest, prompts: list[list[int]]) -> None:
    count = sum(map(len, prompts)) * request.n * (1 + (request.sampling.logprobs or 0))
    if request.sampling.scores_prompt and count > _MOST_PROMPT_SCORES:
        raise RefusedError(
            f"The prompts would get {count} log-probabilities, over the limit of "
            f"{_MOST_PROMPT_SCORES}. Send fewer prompts in one request, or lower logprobs.",
            "logprobs",
        )


def _failed(request_id: int, failure: Failure) -> RequestError:
    if failure.refused:
        return RequestError(request_id, 400, failure.message)
    message = f"The engine could not finish the reply: {failure.message}."
    return RequestError(request_id, 500, message, code="generation_failed")
