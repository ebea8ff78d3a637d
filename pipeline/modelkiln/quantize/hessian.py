"""States each matrix's problem: what its errors cost in KL, and what it should make up for.

The Hessian is the second moment of the matrix's inputs, as in GPTQ, with each token weighted by its
gradient, as in GuidedQuant (Kim et al. 2025, arXiv:2505.07004). Given the inputs that quantized
matrices before it produce, it should turn those into the source's outputs, as in Qronos (Zhang et
al. 2025, arXiv:2505.11695).
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from modelkiln.quantize.feedback import damping, shrunk
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.quantize.products import product
from modelkiln.quantize.stats import Sensitivity, sinks

_LEAST_DAMPING = 0.01
# Sinks are the same in any text, so the columns can cancel each other's errors on them.
_SINK_DAMPING = 0.001
_PANEL, _TOKENS_AT_ONCE = 512, 4096
_COLUMNS_PER_SHARED_TOKEN = 8


class Problem(NamedTuple):
    """A change D to row i adds row_weights[i] * (D @ hessian @ D - 2 * D @ pull[i]) to the KL."""

    weights: Tensor
    hessian: Tensor
    sensitivity: Sensitivity
    pull: Tensor | None = None
    """[rows, columns]: the product of the outputs' inherited errors with the inputs."""

    def smoothed(self, scales: Tensor | None) -> "Problem":
        """Restates it for inputs that are divided by `scales`, if there are any."""
        if scales is None:
            return self
        return self._replace(
            weights=self.weights.to(scales.device) * scales,
            hessian=self.hessian.div_(scales).div_(scales[:, None]),
            pull=None if self.pull is None else self.pull / scales,
        )


class _Tokens(NamedTuple):
    """A matrix's inputs on the whole text, a batch at a time, and the square roots of weights."""

    inputs: list[Tensor]
    roots: list[Tensor]
    """They are zero at the sinks."""
    sink_roots: Tensor
    window: int | None

    def at_sinks(self, batches: list[Tensor]) -> Tensor:
        firsts = [each[:: self.window] if self.window else each[:0] for each in batches]
        return torch.cat(firsts).float() * self.sink_roots[:, None]

    def runs(self) -> list[range]:
        """Splits the batches into runs that are long enough for an efficient product."""
        size = max(1, _TOKENS_AT_ONCE * len(self.inputs) // max(1, sum(map(len, self.inputs))))
        numbers = range(len(self.inputs))
        return [numbers[start : start + size] for start in numbers[::size]]

    def weighted(self, batches: Mapping[int, Tensor], power: int = 1) -> Tensor:
        """Joins these batches, with each token times this power of its root."""
        roots = torch.cat([self.roots[number] for number in batches]) ** power
        joined = torch.cat(list(batches.values()))
        return joined.mul_(roots.to(joined.dtype)[:, None])


def _add_moments(moments: Tensor, weighted: Tensor) -> None:
    """Adds the lower triangle of the second moment of [tokens, columns], since it is symmetric."""
    weighted = weighted.T.contiguous()
    for start in range(0, len(weighted), _PANEL):
        panel = slice(start, start + _PANEL)
        moments[start:, panel] += product(weighted[start:], weighted[panel].T)


def _mirrored(moments: Tensor) -> Tensor:
    """Fills in the triangle that `_add_moments` leaves out."""
    for start in range(0, len(moments), _PANEL):
        panel, after = slice(start, start + _PANEL), slice(start + _PANEL, None)
        moments[panel, panel] = (moments[panel, panel] + moments[panel, panel].T) / 2
        moments[panel, after] = moments[after, panel].T
    return moments


@dataclass
class LayerProblems:
    """States the problems of a layer's matrices, from the inputs that the source gives them."""

    sources: dict[WeightId, Tensor]
    inputs: Mapping[WeightId, list[Tensor]]
    """For each product that a matrix took part in, its inputs."""
    folder: Path
    window: int
    repeats: float
    """The whole text's length, as a multiple of the part whose gradients were taken."""
    device: torch.device
    dtype: torch.dtype = torch.float32
    """The type that the source computes in."""
    _pooled: dict[str, Tensor] = field(default_factory=dict)
    _pooling: Lock = field(default_factory=Lock)

    def sensitivity(self, weight_id: WeightId) -> Sensitivity:
        return Sensitivity.load(self.folder, weight_id, len(self.sources[weight_id]), self.device)

    def of(self, weight_id: WeightId, given: list[Tensor] | None = None) -> Problem:
        """States a matrix's problem. `given` are its inputs after the quantized ones before it."""
        weights, stats = self.sources[weight_id], self.sensitivity(weight_id)
        tokens = self._tokens(weight_id, stats, given)
        moments, count = self._moments(weight_id, tokens), sum(map(len, tokens.inputs))
        if len(stats.looked_up):
            moments += stats.looked_up
            count += len(stats.token_weights) or len(moments)
        if weight_id.expert is not None:
            added = len(moments) // _COLUMNS_PER_SHARED_TOKEN
            with self._pooling:
                moments.add_(self._pooled_moments(weight_id.parameter), alpha=added)
            count += added
        hessian = shrunk(_mirrored(moments), count, _LEAST_DAMPING)
        if tokens.inputs:
            firsts = tokens.at_sinks(tokens.inputs)
            hessian.addmm_(firsts.T, firsts).diagonal().add_(_SINK_DAMPING * firsts.square().sum(0))
        if given is None:
            return Problem(weights, hessian, stats)
        kept = 1 / (1 + damping(len(hessian), count, _LEAST_DAMPING))
        return Problem(weights, hessian, stats, self._pull(weight_id, tokens, kept))

    def _tokens(
        self, weight_id: WeightId, stats: Sensitivity, given: list[Tensor] | None = None
    ) -> _Tokens:
        """Weighs the tokens. Those whose gradients were not taken get the median weight."""
        own = [stats.inputs] if len(stats.inputs) else self.inputs.get(weight_id, [])
        inputs, known = [each.flatten(0, -2) for each in given or own], stats.token_weights
        window = self.window if weight_id.expert is None else None
        if not len(known):
            return _Tokens([], [], known, window)
        is_sink = sinks(len(known), window, known)
        usual, at_sink = known.median(), (known * is_sink).sum() / is_sink.sum().clamp(min=1)
        parts = [known] if len(stats.inputs) else known.split(stats.counts.tolist())
        roots, sink_roots = [], []
        for number, each in enumerate(inputs):
            is_sink = sinks(len(each), window, each)
            is_known = number < len(parts) and len(parts[number]) == len(each)
            weights = parts[number] if is_known else torch.where(is_sink, at_sink, usual)
            root = (weights / self.repeats).sqrt()
            roots.append(root * ~is_sink)
            sink_roots.append(root[::window] if window else root[:0])
        return _Tokens(inputs, roots, torch.cat([*sink_roots, known[:0]]), window)

    def _moments(self, weight_id: WeightId, tokens: _Tokens) -> Tensor:
        columns = self.sources[weight_id].shape[1]
        moments = torch.zeros(columns, columns, device=self.device)
        for run in tokens.runs():
            _add_moments(moments, tokens.weighted({n: tokens.inputs[n] for n in run}))
        return moments

    def _pooled_moments(self, stack: str) -> Tensor:
        """Returns one token's worth of the mean Hessian of a layer's experts.

        Some tokens' worth of it hardly change a busy expert, and stand in for one that few reached.
        """
        if stack not in self._pooled:
            experts = [each for each in self.sources if each.parameter == stack]
            tokens = {each: self._tokens(each, self.sensitivity(each)) for each in experts}
            count = sum(len(inputs) for each in tokens.values() for inputs in each.inputs)
            self._pooled[stack] = sum(map(self._moments, tokens, tokens.values())) / max(1, count)
        return self._pooled[stack]

    def _pull(self, weight_id: WeightId, tokens: _Tokens, kept: float) -> Tensor:
        """Returns `Problem.pull`. Damping has `kept` that share of the Hessian's sampled part."""
        given, own = tokens.inputs, [each.flatten(0, -2) for each in self.inputs[weight_id]]
        weights = self.sources[weight_id].to(self.device, given[0].dtype)
        is_wide = len(weights) < weights.shape[1]
        # The weights multiply each token's error, or the sum over tokens, whichever is less work.
        total = torch.zeros(min(weights.shape), weights.shape[1], device=self.device)
        for run in tokens.runs():
            errors = {n: own[n] - given[n] for n in run}
            errors = {n: product(e, weights.T) for n, e in errors.items()} if is_wide else errors
            total += product(tokens.weighted(errors, 2).T, torch.cat([given[n] for n in run]))
        pull = total if is_wide else product(weights, total.to(weights.dtype)).float()
        firsts = tokens.at_sinks(given)
        sink_errors = weights.float() @ (tokens.at_sinks(own) - firsts).T
        return pull.mul_(kept).addmm_(sink_errors, firsts)
