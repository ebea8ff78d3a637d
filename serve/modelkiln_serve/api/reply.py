"""Defines how a protocol turns an engine's deltas into a stream or into one document."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.worker.messages import Delta, EngineRequest

Json = dict[str, Any]


class Usage(NamedTuple):
    prompt: int
    completion: int
    cached: int | None
    """The prompt tokens that came from the cache, or None if the runtime does not tell."""


def merge(deltas: list[Delta]) -> list[Delta]:
    """Joins the deltas of each choice into one, in the order of the choices."""
    by_choice = defaultdict(list)
    for delta in deltas:
        by_choice[delta.choice].append(delta)
    return [
        replace(
            parts[-1],
            text="".join(part.text for part in parts),
            logprobs=[entry for part in parts for entry in part.logprobs],
        )
        for _, parts in sorted(by_choice.items())
    ]


def new_call_id() -> str:
    # Mistral's templates refuse any id but nine letters and digits.
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Reply(ABC):
    """The reply to one request. `latest` holds the last delta of each of its choices."""

    id_prefix = ""

    def __init__(self, model: str, request: EngineRequest) -> None:
        self.id, self.created = self.id_prefix + secrets.token_hex(12), int(time.time())
        self.model, self.request, self.fingerprint = model, request, ""
        self.latest: dict[int, Delta] = {}

    @property
    def finished(self) -> bool:
        done = sum(delta.finish_reason is not None for delta in self.latest.values())
        return done == self.request.choices

    @property
    def usage(self) -> Usage:
        # The `n` choices of a prompt count it once.
        firsts = [delta for index, delta in self.latest.items() if index % self.request.n == 0]
        cached = [delta.cached_tokens for delta in firsts if delta.cached_tokens is not None]
        return Usage(
            sum(delta.prompt_tokens for delta in firsts),
            sum(delta.completion_tokens for delta in self.latest.values()),
            sum(cached) if cached else None,
        )

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """Returns the response's body, given all deltas of the finished request."""


class StreamableReply(Reply):
    """A reply that can also be sent as server-sent events."""

    @abstractmethod
    def stream(self, deltas: list[Delta]) -> bytes:
        """Returns the events for these deltas, and the closing events once the reply is over."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """Returns the last event of a stream that fails."""


class CountReply(Reply):
    """The reply to a request that only counts its prompt's tokens."""

    def __init__(self, model: str, request: EngineRequest, **head: str) -> None:
        super().__init__(model, replace(request, counts_only=True, stream=False))
        self._head = head

    def whole(self, deltas: list[Delta]) -> Json:
        return {**self._head, "input_tokens": self.usage.prompt}
