"""Picks a token from logits.

It works on llama.cpp's own buffer and never sorts the whole vocabulary, which makes it cheaper
than the library's sampler chain. The order of the steps is that of transformers.
"""

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.engines.base import Sampling

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

_BLOCK = 256


class Sampler:
    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._settings = sampling
        self._random = np.random.default_rng(sampling.seed)
        self._prompt = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._counts: dict[int, int] = {}
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)

    def pick(self, logits: Floats) -> int | None:
        """Picks a token, or None if the logits hold NaN or allow none. Overwrites `logits`."""
        self._adjust(logits)
        token = int(logits.argmax())
        if not -np.inf < logits[token] < np.inf:
            return None
        if not self._settings.greedy:
            token = self._draw(logits, logits[token])
        self._counts[token] = self._counts.get(token, 0) + 1
        return token

    def _adjust(self, logits: Floats) -> None:
        settings = self._settings
        if self._prompt is not None:
            seen = np.concatenate([self._prompt, np.fromiter(self._counts, np.intp)])
            values, penalty = logits[seen], settings.repetition_penalty
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        if settings.frequency_penalty or settings.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = counts * settings.frequency_penalty + settings.presence_penalty
            logits[np.fromiter(self._counts, np.intp)] -= penalties
        if settings.logit_bias:
            logits[self._biased] += self._biases

    def _draw(self, logits: Floats, highest: np.float32) -> int:
        settings = self._settings
        tokens = None
        if 0 < settings.top_k < len(logits):
            tokens = top_indices(logits, settings.top_k)
            logits = logits[tokens]
        logits -= highest
        logits /= settings.temperature
        weights = np.exp(logits, out=logits)
        if settings.top_p < 1 or settings.min_p > 0:
            kept = _nucleus(weights, settings.top_p, settings.min_p)
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        index = _weighted_index(weights, self._random)
        return index if tokens is None else int(tokens[index])


def top_indices(values: Floats, count: int) -> Indices:
    """Returns the indices of the `count` largest values, largest first."""
    block_maxima = np.maximum.reduceat(values, np.arange(0, len(values), _BLOCK))
    # At least `count` values reach the count-th largest of these, and usually few more.
    floor = np.sort(block_maxima)[-count] if count <= len(block_maxima) else -np.inf
    candidates = np.flatnonzero(values >= floor)
    return candidates[np.argsort(-values[candidates])[:count]]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _nucleus(weights: Floats, top_p: float, min_p: float) -> Indices:
    """Returns the indices that top-p and min-p keep. The largest weight is 1."""
    total = float(weights.sum())
    # Weights below this floor add up to less than 1 - top_p, so none of them is kept.
    floor = min(1.0, max(min_p, (1 - top_p) * total / len(weights)))
    kept = np.flatnonzero(weights >= floor)
    if top_p < 1:
        kept = kept[np.argsort(-weights[kept])]
        kept = kept[: np.cumsum(weights[kept], dtype=np.float64).searchsorted(top_p * total) + 1]
    return kept


def _weighted_index(weights: Floats, random: np.random.Generator) -> int:
    """Draws a block and then a member, since a running sum over a vocabulary is slow."""
    start = 0
    if len(weights) > _BLOCK:
        block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = _BLOCK * _roulette(block_sums, random)
    return start + _roulette(weights[start : start + _BLOCK], random)


def _roulette(weights: Floats, random: np.random.Generator) -> int:
    sums = np.cumsum(weights, dtype=np.float64)
    return int(sums.searchsorted(random.random() * sums[-1], side="right"))
