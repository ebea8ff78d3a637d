"""GPTQ (Frantar et al. 2022, arXiv:2210.17323), with a search for each group's scale.

A row's error d costs d H d', where H is the Hessian. Columns are rounded one after another, most
important first (act-order), and those still to come make up for each error.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix, divided
from modelkiln.quantize.feedback import ErrorFeedback

# More rows than this at once fall out of the processor's cache.
_ROWS_AT_ONCE = {"cpu": 1024, "cuda": 32768}
# GPTQ's lazy batches: so many columns take on all earlier errors in one matrix product.
_LAZY_COLUMNS, _PANEL_COLUMNS = 8, 256
_ROW_PANELS = 4


def _column_order(importance: Tensor, codecs: Sequence[Codec]) -> Tensor:
    """Important columns first, as far as keeping each group and each block together allows."""
    order = torch.arange(len(importance), device=importance.device)
    spans = sorted({1, len(order), *(span for c in codecs for span in (c.group, c.block))})
    for part, whole in pairwise(accumulate(spans, math.lcm)):
        parts = order.view(-1, whole // part, part)
        ranks = importance[parts].sum(2).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks[..., None], 1).flatten()
    return order


def _round_group(
    weights: Tensor, feedback: Tensor, costs: list[float], codec: Codec, shared: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rounds [group, rows] under every candidate scale at once, and keeps each row's best.

    Judging a scale by the loss after error feedback, not before, finds those that happen to
    put the weights close to levels.
    """
    size, rows = weights.shape
    scales, offsets = codec.candidates(weights, shared)
    steps = divided(scales.new_ones(()), scales)
    errors = torch.addcmul(-offsets * steps, weights[:, None], steps).view(size, -1)
    levels, losses = torch.empty_like(errors), torch.zeros_like(errors[0])
    for column, (error, level, cost) in enumerate(zip(errors, levels, costs, strict=True)):
        if (start := column - column % _LAZY_COLUMNS) < column:
            error.addmv_(errors[start:column].T, feedback[column, start:column], alpha=-1)
        elif start:
            batch = slice(start, start + _LAZY_COLUMNS)
            errors[batch].addmm_(feedback[batch, :start], errors[:start], alpha=-1)
        codec.nearest(error, out=level)
        losses.addcmul_(error.sub_(level), error, value=cost)
    losses = losses.view(-1, rows) * scales.square()
    # With a scale of zero the errors above are all zero, whatever the weights were.
    losses = torch.where(scales == 0, torch.inf, losses)
    best = losses.min(0).indices * rows + torch.arange(rows, device=weights.device)
    scale, offset = scales.flatten()[best], offsets.flatten()[best]
    return levels.index_select(1, best), scale, offset, errors.index_select(1, best) * scale


def _round_rows(weights: Tensor, feedback: ErrorFeedback, codec: Codec) -> QuantizedMatrix:
    columns = weights.T.contiguous().index_select(0, feedback.order).float()
    errors = torch.empty_like(columns)
    levels, scales, offsets, shares = [], [], [], []
    for panel in feedback.panels:
        targets = feedback.targets(panel, columns, errors)
        within, costs = feedback.within(panel), feedback.costs[panel].tolist()
        for start in range(0, len(targets), codec.group):
            group, end = slice(start, start + codec.group), start + codec.group
            if (panel.start + start) % codec.block == 0:
                block = targets[start : start + codec.block]
                shares.append(codec.share(block if len(block) == codec.block else columns))
            level, scale, offset, rounding = _round_group(
                targets[group], within[group, group], costs[group], codec, shares[-1]
            )
            targets[end:].addmm_(within[end:, group], rounding, alpha=-1)
            errors[panel][group] = columns[panel][group] - torch.addcmul(offset, level, scale)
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
        quantized.levels.T.index_select(0, order.argsort()).T.contiguous(),
        quantized.scales[:, groups],
        quantized.offsets[:, groups],
        quantized.shared[:, order[:: codec.block].argsort()],
    )


class GptqQuantizer:
    """Quantizes any matrix that has this damped Hessian, with any of `codecs`."""

    def __init__(self, hessian: Tensor, codecs: Sequence[Codec]) -> None:
        # Factoring takes longer than rounding a sample of rows, so one order serves all codecs.
        order = _column_order(hessian.diagonal(), codecs)
        group = math.lcm(*(codec.group for codec in codecs))
        self._feedback = ErrorFeedback(hessian, order, group * max(1, _PANEL_COLUMNS // group))

    def quantize(
        self, weights: Tensor, codec: Codec, output_hessian: Tensor | None = None
    ) -> QuantizedMatrix:
        """With a Hessian of the outputs, later rows also make up for the errors of earlier ones.

        That is the idea of YAQA (Tseng et al. 2025, arXiv:2505.22988), in a few large steps.
        """
        if output_hessian is None:
            return self._quantize_rows(weights, codec)
        order = output_hessian.diagonal().argsort(descending=True, stable=True)
        feedback = ErrorFeedback(output_hessian, order, -(-len(order) // _ROW_PANELS))
        weights = weights[order].float()
        errors, parts = torch.empty_like(weights), []
        for panel in feedback.panels:
            parts.append(self._quantize_rows(feedback.targets(panel, weights, errors), codec))
            errors[panel] = weights[panel] - parts[-1].dequantized()
        return QuantizedMatrix.stacked(parts).rows(order.argsort())

    def _quantize_rows(self, weights: Tensor, codec: Codec) -> QuantizedMatrix:
        feedback = self._feedback
        with torch.inference_mode():
            parts = [
                _in_stored_order(_round_rows(rows, feedback, codec), feedback.order, codec)
                for rows in weights.split(_ROWS_AT_ONCE[weights.device.type])
            ]
        return QuantizedMatrix.stacked(parts)
