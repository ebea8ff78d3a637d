"""Rounding one matrix so that its errors cancel where the model would notice them.

A row's error d costs d H d', where H is the second moment of the matrix's inputs. Columns are
rounded one after another, and the columns still to come make up for each error (as in GPTQ).
"""

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, Rounded, divided

# More rows than this at once fall out of the processor's cache.
_ROWS_AT_ONCE = {"cpu": 1024, "cuda": 32768}


def damped(moment: Tensor, share: float) -> Tensor:
    """Shrinks the correlations, which a sample overstates, and keeps unused channels finite."""
    diagonal = moment.diagonal()
    floor = 1e-3 * diagonal.median() + 1e-7 * diagonal.mean() + 1e-30
    return moment + torch.diag(share * diagonal + floor)


def _inverse_factor(moment: Tensor) -> Tensor:
    """The upper triangular U with U'U = inverse(moment), up to a factor."""
    size = (moment.diagonal() / moment.diagonal().max()).sqrt()
    correlation = (moment / moment.diagonal().max() / size / size[:, None]).flip(0, 1)
    identity = torch.eye(len(moment), device=moment.device)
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
        if column:
            error.addmv_(errors[:column].T, feedback[column, :column], alpha=-1)
        codec.nearest(error, out=level)
        error.sub_(level)
    losses = (costs @ errors.square()).view(-1, rows) * scales.square()
    # With a scale of zero the errors above are all zero, whatever the weights were.
    losses = torch.where(scales == 0, torch.inf, losses)
    best = losses.argmin(0) * rows + torch.arange(rows, device=weights.device)
    scale, offset = scales.flatten()[best], offsets.flatten()[best]
    return levels[:, best], scale, offset, errors[:, best] * scale


def _round_rows(weights: Tensor, feedback: Tensor, costs: Tensor, codec: Codec) -> Rounded:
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
    return Rounded(
        torch.cat(levels).T,
        torch.stack(scales, 1),
        torch.stack(offsets, 1),
        torch.stack(shares).permute(2, 0, 1),
    )


def _in_stored_order(rounded: Rounded, order: Tensor, codec: Codec) -> Rounded:
    groups = order[:: codec.group].argsort()
    return Rounded(
        rounded.levels[:, order.argsort()].contiguous(),
        rounded.scales[:, groups],
        rounded.offsets[:, groups],
        rounded.shared[:, order[:: codec.block].argsort()],
    )


class Rounder:
    """Rounds any matrix that has these inputs. `moment` is H, already damped."""

    def __init__(self, moment: Tensor) -> None:
        self.moment = moment
        self._prepared: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def _prepare(self, codec: Codec) -> tuple[Tensor, Tensor, Tensor]:
        if (key := (codec.group, codec.block)) not in self._prepared:
            order = _column_order(self.moment.diagonal(), codec)
            factor = _inverse_factor(self.moment[order][:, order])
            feedback = (factor / factor.diagonal()[:, None]).T.contiguous()
            self._prepared[key] = order, feedback, factor.diagonal() ** -2
        return self._prepared[key]

    def round(self, weights: Tensor, codec: Codec) -> Rounded:
        order, feedback, costs = self._prepare(codec)
        with torch.inference_mode():
            parts = [
                _in_stored_order(
                    _round_rows(rows[:, order].float(), feedback, costs, codec), order, codec
                )
                for rows in weights.split(_ROWS_AT_ONCE[weights.device.type])
            ]
        return Rounded.stacked(parts)
