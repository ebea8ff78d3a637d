"""GPTQ (Frantar et al. 2022, arXiv:2210.17323), with a search for each group's scale.

A row's error d costs d H d', where H is the Hessian. Columns are rounded one after another, most
important first (act-order), and those still to come make up for each error.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix, divided
from modelkiln.quantize.codecs.codebook import Codebook
from modelkiln.quantize.feedback import ErrorFeedback

# Rows rounded at once. More would not fit a CPU's cache; with fewer, a GPU waits on launches.
_CPU_ROWS, _GPU_ROWS = 1024, 32768
_FACTOR_VALUES_AT_ONCE = 2**28
# GPTQ's lazy batches: this many columns take on all earlier errors in one matrix product.
_LAZY_COLUMNS, _PANEL_COLUMNS = 8, 256
_ROW_PANELS = 4


def _column_order(importance: Tensor, codecs: Sequence[Codec]) -> Tensor:
    """Orders the columns by falling importance, keeping vectors, groups and blocks together."""
    order = torch.arange(len(importance), device=importance.device)
    vector = max(codec.vector for codec in codecs)
    spans = sorted({vector, len(order), *(span for c in codecs for span in (c.group, c.block))})
    for part, whole in pairwise(accumulate(spans, math.lcm)):
        parts = order.view(-1, whole // part, part)
        ranks = importance[parts].sum(2).argsort(dim=1, descending=True, stable=True)
        order = parts.take_along_dim(ranks[..., None], 1).flatten()
    return order


def batch_size(rows: int, columns: int, device: torch.device) -> int:
    """Returns how many matrices of this shape to round together as one batch."""
    return max(1, min(_rows_at_once(device) // rows, _FACTOR_VALUES_AT_ONCE // columns**2))


def _rows_at_once(device: torch.device) -> int:
    return _CPU_ROWS if device.type == "cpu" else _GPU_ROWS


def _round_group(
    weights: Tensor, feedback: Tensor, costs: Tensor, codec: Codec, shared: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rounds [group, rows] under every candidate scale at once, and keeps each row's best.

    The rows are those of a batch of matrices, each with its `feedback` [group, group] and `costs`
    [group]. Judging a scale by the loss after error feedback, not before, finds those that
    happen to put the weights close to levels.

    Returns the levels [group, rows], each row's scale and offset, and the errors [group, rows].
    """
    size, batch = len(weights), len(feedback)
    scales, offsets = (
        part.view(len(part), batch, -1).transpose(0, 1).contiguous()
        for part in codec.candidates(weights, shared)
    )
    # `scales` and `offsets` are [batch, candidates, rows]. `errors` starts as the weights in units
    # of each scale, [group, batch, candidates x rows], and each column ends as its rounding error.
    steps = divided(scales.new_ones(()), scales)
    errors = torch.addcmul(-offsets * steps, weights.view(size, batch, 1, -1), steps).flatten(2)
    levels, by_matrix = torch.empty_like(errors), errors.transpose(0, 1)
    for column, (error, level) in enumerate(zip(errors.flatten(1), levels.flatten(1), strict=True)):
        # Each column takes on the errors of its lazy batch, and each batch those of all before it.
        start = column - column % _LAZY_COLUMNS
        if start < column and batch == 1:
            error.addmv_(errors[start:column, 0].T, feedback[0, column, start:column], alpha=-1)
        elif column:
            taking = slice(column, column + (1 if start < column else _LAZY_COLUMNS))
            giving = slice(start if start < column else 0, column)
            by_matrix[:, taking].baddbmm_(
                feedback[:, taking, giving], by_matrix[:, giving], alpha=-1
            )
        codec.nearest(error, out=level)
        error.sub_(level)
    losses = (costs[:, None] @ by_matrix.square()).view_as(scales) * scales.square()
    # Rule out a scale of zero: its errors above are all zero, whatever the weights were.
    losses = torch.where(scales == 0, torch.inf, losses)
    places = torch.arange(scales.numel(), device=weights.device).view_as(scales)
    best = places.gather(1, losses.min(1, keepdim=True).indices).flatten()
    scale, offset = scales.flatten()[best], offsets.flatten()[best]
    level, error = (part.flatten(1).index_select(1, best) for part in (levels, errors))
    return level, scale, offset, error * scale


def _round_vectors(
    weights: Tensor, feedback: Tensor, costs: Tensor, codec: Codebook, shared: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Does the work of `_round_group` for a codebook, with feedback only from group to group."""
    size, batch = len(weights), len(feedback)
    identity = torch.eye(size, device=weights.device).expand_as(feedback)
    to_errors = torch.linalg.solve_triangular(feedback, identity, upper=False)
    importance = (costs[:, None] @ to_errors.square())[:, 0]
    importance = (importance / importance.amax(1, keepdim=True)).T
    level, scale = codec.search(
        weights, importance.repeat_interleave(weights.shape[1] // batch, 1), shared
    )
    missed = (weights - level * scale).view(size, batch, -1).transpose(0, 1)
    return level, scale, torch.zeros_like(scale), (to_errors @ missed).transpose(0, 1).flatten(1)


def _round_rows(
    matrices: Sequence[Tensor], feedbacks: list[ErrorFeedback], codec: Codec
) -> list[QuantizedMatrix]:
    """Rounds matrices of one shape side by side, each in the column order of its own Hessian."""
    batch, rows = len(matrices), len(matrices[0])
    ordered = zip(matrices, feedbacks, strict=True)
    columns = torch.cat([m.T.contiguous().index_select(0, f.order) for m, f in ordered], 1).float()
    errors = torch.empty_like(columns)
    parts = list(zip(feedbacks, columns.split(rows, 1), errors.split(rows, 1), strict=True))
    levels, scales, offsets, shares = [], [], [], []
    for panel in feedbacks[0].panels:
        targets = torch.cat([each.targets(panel, *own) for each, *own in parts], 1)
        by_matrix = targets.view(len(targets), batch, rows).transpose(0, 1)
        within = torch.stack([each.within(panel) for each in feedbacks])
        costs = torch.stack([each.costs[panel] for each in feedbacks])
        for start in range(0, len(targets), codec.group):
            group, end = slice(start, start + codec.group), start + codec.group
            if (panel.start + start) % codec.block == 0:
                block = targets[start : start + codec.block]
                shares.append(codec.share(block if len(block) == codec.block else columns))
            work = targets[group], within[:, group, group], costs[:, group]
            if isinstance(codec, Codebook):
                level, scale, offset, rounding = _round_vectors(*work, codec, shares[-1])
            else:
                level, scale, offset, rounding = _round_group(*work, codec, shares[-1])
            rounding = rounding.view(-1, batch, rows).transpose(0, 1)
            by_matrix[:, end:].baddbmm_(within[:, end:, group], rounding, alpha=-1)
            errors[panel][group] = columns[panel][group] - torch.addcmul(offset, level, scale)
            levels.append(level.to(torch.int16))
            scales.append(scale)
            offsets.append(offset)
    whole = QuantizedMatrix(
        torch.cat(levels).T,
        torch.stack(scales, 1),
        torch.stack(offsets, 1),
        torch.stack(shares).permute(2, 0, 1),
    )
    return [
        _in_stored_order(whole.rows(slice(n * rows, (n + 1) * rows)), each.order, codec)
        for n, each in enumerate(feedbacks)
    ]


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
        self.feedback = ErrorFeedback(hessian, order, group * max(1, _PANEL_COLUMNS // group))

    def quantize(
        self, weights: Tensor, codec: Codec, output_hessian: Tensor | None = None
    ) -> QuantizedMatrix:
        """Quantizes one matrix with GPTQ.

        Given a Hessian of the outputs, later rows also make up for the errors of earlier ones. That
        is the idea of YAQA (Tseng et al. 2025, arXiv:2505.22988), in a few large steps.
        """
        if output_hessian is None:
            return quantize_together([(self, weights)], codec)[0]
        order = output_hessian.diagonal().argsort(descending=True, stable=True)
        feedback = ErrorFeedback(output_hessian, order, -(-len(order) // _ROW_PANELS))
        weights = weights[order].float()
        errors = torch.empty_like(weights)
        parts: list[QuantizedMatrix] = []
        for panel in feedback.panels:
            parts.append(self.quantize(feedback.targets(panel, weights, errors), codec))
            errors[panel] = weights[panel] - parts[-1].dequantized()
        return QuantizedMatrix.stacked(parts).rows(order.argsort())


def quantize_together(
    work: list[tuple[GptqQuantizer, Tensor]], codec: Codec, threads: int = 1
) -> list[QuantizedMatrix]:
    """Quantizes matrices of one shape as a batch. Threads split the rows of a tall matrix."""
    feedbacks = [quantizer.feedback for quantizer, _ in work]
    pieces = (weights.split(_rows_at_once(weights.device)) for _, weights in work)

    def round_rows(matrices: Sequence[Tensor]) -> list[QuantizedMatrix]:
        with torch.inference_mode():
            return _round_rows(matrices, feedbacks, codec)

    with ThreadPoolExecutor(threads) as pool:
        parts = list((pool.map if threads > 1 else map)(round_rows, zip(*pieces, strict=True)))
    return [QuantizedMatrix.stacked(list(each)) for each in zip(*parts, strict=True)]
