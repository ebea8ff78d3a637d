"""GPTQ (Frantar et al. 2022, arXiv:2210.17323), with a search for each group's scale.

A row's error d costs d H d', where H is the Hessian. Columns are rounded one after another, most
important first (act-order), and the inverse Hessian spreads each error over those still to come.
"""

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix, divided

# More rows than this at once fall out of the processor's cache.
_ROWS_AT_ONCE = {"cpu": 1024, "cuda": 32768}
# GPTQ's lazy batch: so many columns take on all earlier errors in one matrix product.
_LAZY_COLUMNS = 8


def damped(hessian: Tensor, share: float) -> Tensor:
    """Shrinks the correlations, which a sample overstates, and keeps unused channels finite."""
    diagonal = hessian.diagonal()
    floor = 1e-3 * diagonal.median() + 1e-7 * diagonal.mean() + 1e-30
    return hessian + torch.diag(share * diagonal + floor)


def inverse_hessian_cholesky(hessian: Tensor) -> Tensor:
    """Inverts the Hessian: the upper Cholesky factor U with U'U = inverse(H), up to a scale."""
    size = (hessian.diagonal() / hessian.diagonal().max()).sqrt()
    correlation = (hessian / hessian.diagonal().max() / size / size[:, None]).flip(0, 1)
    identity = torch.eye(len(hessian), device=hessian.device)
    for extra in (0, 0.01, 0.1, 1):
        lower, failed = torch.linalg.cholesky_ex(correlation + extra * identity)
        if not failed:
            break
    else:
        lower = identity
    return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True) / size


def _column_order(importance: Tensor, codec: Codec) -> Tensor:
    """Important columns first, as far as keeping each group and each block together allows."""
    order = torch.arange(len(importance), device=importance.device)
    for whole, part in ((codec.group, 1), (codec.block, codec.group), (len(order), codec.block)):
        parts = order.view(-1, whole // part, part)
        ranks = importance[parts].sum(2).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks[..., None], 1).flatten()
    return order


def _round_group(
    weights: Tensor, feedback: Tensor, costs: Tensor, codec: Codec, shared: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rounds [group, rows] under every candidate scale at once, and keeps each row's best.

    Judging a scale by the loss after error feedback, not before, finds those that happen to
    put the weights close to levels.
    """
    size, rows = weights.shape
    scales, offsets = codec.candidates(weights, shared)
    errors = divided(weights[:, None] - offsets, scales).view(size, -1)
    levels = torch.empty_like(errors)
    for column, (error, level) in enumerate(zip(errors, levels, strict=True)):
        if (start := column - column % _LAZY_COLUMNS) < column:
            error.addmv_(errors[start:column].T, feedback[column, start:column], alpha=-1)
        elif start:
            batch = slice(start, start + _LAZY_COLUMNS)
            errors[batch].addmm_(feedback[batch, :start], errors[:start], alpha=-1)
        codec.nearest(error, out=level)
        error.sub_(level)
    losses = (costs @ errors.square()).view(-1, rows) * scales.square()
    # With a scale of zero the errors above are all zero, whatever the weights were.
    losses = torch.where(scales == 0, torch.inf, losses)
    best = losses.argmin(0) * rows + torch.arange(rows, device=weights.device)
    scale, offset = scales.flatten()[best], offsets.flatten()[best]
    return levels[:, best], scale, offset, errors[:, best] * scale


def _round_rows(weights: Tensor, feedback: Tensor, costs: Tensor, codec: Codec) -> QuantizedMatrix:
    """`feedback[j, i]` is how much of column i's error column j takes on."""
    columns = weights.T.clone(memory_format=torch.contiguous_format)
    levels, scales, offsets, shares = [], [], [], []
    for start in range(0, len(columns), codec.group):
        group, end = slice(start, start + codec.group), start + codec.group
        if start % codec.block == 0:
            shares.append(codec.share(columns[start : start + codec.block]))
        level, scale, offset, errors = _round_group(
            columns[group], feedback[group, group], costs[group], codec, shares[-1]
        )
        columns[end:].addmm_(feedback[end:, group], errors, alpha=-1)
        levels.append(level.to(torch.int16))
        scales.append(scale)
        offsets.append(offset)
    return QuantizedMatrix(
        torch.cat(levels).T,
        torch.stack(scales, 1),
        torch.stack(offsets, 1),
        torch.stack(shares).permute(2, 0, 1),
    )


def _in_stored_order(quantized: QuantizedMatrix, order: Tensor, codec: Codec) -> QuantizedMatrix:
    groups = order[:: codec.group].argsort()
    return QuantizedMatrix(
        quantized.levels[:, order.argsort()].contiguous(),
        quantized.scales[:, groups],
        quantized.offsets[:, groups],
        quantized.shared[:, order[:: codec.block].argsort()],
    )


class GptqQuantizer:
    """Quantizes any matrix that has this Hessian, which is already damped."""

    def __init__(self, hessian: Tensor) -> None:
        self.hessian = hessian
        self._prepared: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def _prepare(self, codec: Codec) -> tuple[Tensor, Tensor, Tensor]:
        if (key := (codec.group, codec.block)) not in self._prepared:
            order = _column_order(self.hessian.diagonal(), codec)
            factor = inverse_hessian_cholesky(self.hessian[order][:, order])
            feedback = (factor / factor.diagonal()[:, None]).T.contiguous()
            self._prepared[key] = order, feedback, factor.diagonal() ** -2
        return self._prepared[key]

    def quantize(self, weights: Tensor, codec: Codec) -> QuantizedMatrix:
        order, feedback, costs = self._prepare(codec)
        with torch.inference_mode():
            parts = [
                _in_stored_order(
                    _round_rows(rows[:, order].float(), feedback, costs, codec), order, codec
                )
                for rows in weights.split(_ROWS_AT_ONCE[weights.device.type])
            ]
        return QuantizedMatrix.stacked(parts)
