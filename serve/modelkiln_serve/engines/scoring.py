"""Reads the logits at a prompt's own positions, for a request with `echo` and for the gates."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from modelkiln_serve.engines.base import Token
from modelkiln_serve.engines.llamacpp.sampler import Floats, log_softmax, top_indices

Reached = Callable[[int], None]
"""A progress callback that gets each scored position, since a long prompt can take minutes."""


class Scorer(Protocol):
    """A loaded model that gives the logits at chosen positions of a prompt."""

    def logits(
        self, tokens: list[int], places: Sequence[int], reached: Reached = lambda _: None
    ) -> Floats:
        """Runs the tokens from an empty cache, and returns the logits at `places`, which ascend."""


class Readout(NamedTuple):
    """The positions whose logits are wanted, and a callback that gets each as it is computed.

    So the logits of a long prompt are never all in memory.
    """

    places: Sequence[int]
    take: Callable[[int, Floats], None]
    """Gets a position and its logits, which are valid only during the call."""

    def within(self, start: int, count: int) -> Sequence[int]:
        """Returns the wanted positions among the `count` that begin at `start`."""
        first, end = (bisect_left(self.places, place) for place in (start, start + count))
        return self.places[first:end]


def rows_readout(places: Sequence[int], rows: list[Floats], reached: Reached) -> Readout:
    """Makes a readout that appends the logits of each position to `rows`."""

    def take(place: int, logits: Floats) -> None:
        rows.append(logits.copy())
        reached(place)

    return Readout(places, take)


def scored(sequence: int, token: int, logprobs: Floats, alternatives: int) -> Token:
    """Makes a Token with its log-probability and its likeliest alternatives."""
    best = top_indices(logprobs, alternatives) if alternatives else ()
    others = tuple((int(other), float(logprobs[other])) for other in best)
    return Token(sequence, token, float(logprobs[token]), others)


def prompt_readout(
    sequence: int, prompt: list[int], alternatives: int, scores: list[Token]
) -> Readout:
    """Makes a readout that appends the score of each prompt token but the first to `scores`."""

    def take(place: int, logits: Floats) -> None:
        scores.append(scored(sequence, prompt[place + 1], log_softmax(logits), alternatives))

    return Readout(range(len(prompt) - 1), take)
