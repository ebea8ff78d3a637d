"""Stores the source's outputs on a text: its top logprobs, or its vectors or ranking scores."""

import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.common.errors import GateError

TOP_TOKENS = 256
WINDOW_TOKENS = 256
UNSCORED_TOKENS = 8
"""The first positions of a window are not scored, since they have next to no context."""
_FEWEST_PLACES = 16
_FLOOR = 1e-9


def kl_divergence(source: NDArray[Any], other: NDArray[Any]) -> NDArray[np.float64]:
    """Returns each row's KL over the source's likeliest tokens, with all the rest taken as one."""
    source, other = source.astype(np.float64), other.astype(np.float64)
    rest, other_rest = (np.maximum(1 - np.exp(p).sum(axis=1), _FLOOR) for p in (source, other))
    head = (np.exp(source) * (source - other)).sum(axis=1)
    return np.maximum(head + rest * np.log(rest / other_rest), 0)  # type: ignore[no-any-return]


def split_at_switch(
    tokens: list[int], rows: NDArray[np.int64], switch: int
) -> list[tuple[list[int], list[int]]]:
    """Returns the passes that score these rows, each as its tokens and its rows.

    Past LongRoPE's switch the start of a window changes too, which no shorter prompt sees.
    """
    parts = (tokens[:switch], rows[rows < switch]), (tokens, rows[rows >= switch])
    return [(ids, places.tolist()) for ids, places in parts if len(places)]


class ScoredWindow(NamedTuple):
    """One text, and the source's likeliest tokens after some of its places."""

    tokens: list[int]
    rows: NDArray[np.int64]
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]

    def up_to(self, length: int) -> "ScoredWindow":
        kept = slice(int((self.rows < length).sum()))
        return ScoredWindow(
            self.tokens[:length], self.rows[kept], self.top_ids[kept], self.top_logprobs[kept]
        )

    def kl_by_depth(self, logprobs: NDArray[np.float32], trim: float = 0) -> dict[str, float]:
        """Averages the KL of these logprobs of `top_ids` over each doubling of the depth.

        `trim` is the share of each range's places, the worst ones, that is left out.
        """
        kl, length = kl_divergence(self.top_logprobs, logprobs), len(self.tokens)
        by_depth, start = {}, 0
        while start < length:
            end = max(WINDOW_TOKENS, 2 * start)
            # A few last places join the range before them, since their own mean would be noise.
            end = end if (self.rows >= end).sum() >= _FEWEST_PLACES else length
            within = np.sort(kl[(start <= self.rows) & (self.rows < end)])
            kept = within[: len(within) - int(trim * len(within))]
            by_depth[f"{start} to {end}"], start = round(float(kept.mean()), 6), end
        return by_depth


def _absent() -> NDArray[Any]:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class _Stored:
    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = asdict(self)
        np.savez_compressed(path, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as arrays:
                return cls(**arrays)
        except (OSError, ValueError, TypeError, zipfile.BadZipFile) as error:
            raise GateError(f"{path} is missing or damaged: {error}") from error


@dataclass(frozen=True)
class ReferenceLogprobs(_Stored):
    """The source's logprobs on several windows of text, which lie end to end in `tokens`.

    Row `i` of `next_logprobs`, `top_ids` and `top_logprobs` predicts the token after `tokens[i]`.
    """

    kinds: NDArray[np.str_]
    lengths: NDArray[np.int64]
    tokens: NDArray[np.int32]
    next_logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]
    deep_tokens: NDArray[np.int32] = field(default_factory=_absent)
    """One long window, of which only `deep_rows` are scored. Version 1 files have none."""
    deep_rows: NDArray[np.int64] = field(default_factory=_absent)
    deep_top_ids: NDArray[np.int32] = field(default_factory=_absent)
    deep_top_logprobs: NDArray[np.float32] = field(default_factory=_absent)

    def spans(self) -> list[slice]:
        ends = np.cumsum(self.lengths).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def windows(self) -> list[list[int]]:
        return [self.tokens[span].tolist() for span in self.spans()]

    def longest_window(self, context: int) -> ScoredWindow:
        """Returns the deep window, or else the first, as far as the context reaches."""
        if len(self.deep_tokens):
            deep = self.deep_rows, self.deep_top_ids, self.deep_top_logprobs
            return ScoredWindow(self.deep_tokens.tolist(), *deep).up_to(context)
        rows = np.arange(UNSCORED_TOKENS, self.lengths[0])
        first = ScoredWindow(self.windows()[0], rows, self.top_ids[rows], self.top_logprobs[rows])
        return first.up_to(context)


@dataclass(frozen=True)
class EncoderOutputs(_Stored):
    passages: NDArray[np.str_]
    queries: NDArray[np.str_]
    values: NDArray[np.float32]
    """A vector for each passage; or for each query, a score for each passage."""
