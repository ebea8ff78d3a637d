"""Tracks what one sequence in the engine has yet to read, and picks its tokens."""

from collections import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from modelkiln_serve.engines.base import CacheScope, Failure, Token
from modelkiln_serve.engines.llamacpp.drafting import Drafter, Guess
from modelkiln_serve.engines.llamacpp.forward import Chunk
from modelkiln_serve.engines.llamacpp.sampler import Floats, Sampler, log_softmax
from modelkiln_serve.engines.llamacpp.slots import Slot
from modelkiln_serve.engines.llamacpp.tiles import Tiles
from modelkiln_serve.engines.schemas import unenforceable
from modelkiln_serve.engines.scoring import Readout, scored

if TYPE_CHECKING:
    from modelkiln_serve.engines.llamacpp.grammar import Constraint


@dataclass(eq=False)
class Sequence:
    id: int
    slot: Slot
    prompt: list[int]
    pending: list[int]
    """Tokens that the model has yet to see: the rest of the prompt, then the last pick."""
    tokens_left: int
    sampler: Sampler
    constraint: "Constraint | None"
    logprobs: int | None
    tiles: Tiles
    drafter: Drafter | None
    cache: CacheScope
    cached_tokens: int | None = None
    """None until the prompt's first chunk is scheduled."""
    decoding: bool = False
    readout: Readout | None = None
    prompt_scores: list[Token] = field(default_factory=list)
    _read_places: abc.Sequence[int] = ()
    """The readout's places in the pass that is running."""

    def guess(self) -> list[Guess]:
        """Guesses the next tokens, leaving room for the one that a step adds to a draft."""
        return self.drafter.guess(self.tokens_left - 1, self.constraint) if self.drafter else []

    def chunk(self, tokens: list[int], draft: list[int]) -> Chunk:
        start, self._read_places = len(self.slot.tokens), self.wanted_places(len(tokens))
        sampled = () if self.pending else range(len(tokens) - 1, len(tokens) + len(draft))
        outputs = [*(place - start for place in self._read_places), *sampled]
        return Chunk(self.slot, tokens + draft, outputs)

    def wanted_places(self, count: int) -> abc.Sequence[int]:
        """Returns the readout's places among the next `count` tokens."""
        return self.readout.within(len(self.slot.tokens), count) if self.readout else ()

    def read_out(self, rows: list[Floats]) -> list[Floats]:
        """Gives the readout its rows of a pass, and returns those to sample from."""
        if self.readout:
            for place, logits in zip(self._read_places, rows, strict=False):
                self.readout.take(place, logits)
        return rows[len(self._read_places) :]

    def pick(self, rows: list[Floats], draft: list[int]) -> list[Token | Failure]:
        """Samples as if there were no draft, for as long as the draft has the same tokens."""
        events = []
        for logits, drafted in zip(rows, [*draft, None], strict=True):
            events.append(event := self._sample(logits))
            if isinstance(event, Failure) or event.id != drafted:
                break
        return events

    def _sample(self, logits: Floats) -> Token | Failure:
        logprobs = None if self.logprobs is None else log_softmax(logits)
        if self.constraint and (error := self.constraint.mask(logits)):
            return Failure(self.id, str(unenforceable(error)), refused=True)
        token = self.sampler.pick(logits)
        if token is None:
            return Failure(self.id, "the logits are not finite")
        if self.constraint and (error := self.constraint.advance(token)):
            return Failure(self.id, str(unenforceable(error)), refused=True)
        self.pending, self.decoding, self.tokens_left = [token], True, self.tokens_left - 1
        if self.drafter:
            self.drafter.add(token)
        if logprobs is None:
            return Token(self.id, token)
        return scored(self.id, token, logprobs, self.logprobs or 0)
