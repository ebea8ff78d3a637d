"""GPTQ (Frantar et al. 2022, arXiv:2210.17323), with a search for each group's scale.

A row's error d costs d H d', where H is the Hessian. Columns are rounded one after another, most
important first (act-order), and those still to come make up for each error.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.feedback import ErrorFeedback
from modelkiln.quantize.rounding import TILE, round_group

# Rows rounded at once. More would not fit a CPU's cache.
_ROWS = 1024
# GPTQ's lazy batches: this many columns take on all earlier errors in one matrix product.
_PANEL_COLUMNS = 256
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


@torch.inference_mode()  # type: ignore[untyped-decorator]
def _round_rows(weights: Tensor, feedback: ErrorFeedback, codec: Codec) -> QuantizedMatrix:
    """Rounds rows in the feedback's order of columns.

    The products between panels are made on the weights' device, and all else on the CPU.
    """
    columns = torch.nn.functional.pad(weights.float(), (0, 0, 0, -len(weights) % TILE))
    columns = columns.T.contiguous().index_select(0, feedback.order)
    errors = torch.empty_like(columns, dtype=feedback.dtype)
    levels, scales, offsets, shares = [], [], [], []
    for panel in feedback.panels:
        targets = feedback.targets(panel, columns, errors).cpu()
        within, costs = feedback.within(panel).cpu(), feedback.costs[panel].cpu()
        for start in range(0, len(targets), codec.group):
            group, end = slice(start, start + codec.group), start + codec.group
            if (panel.start + start) % codec.block == 0:
                block = targets[start : start + codec.block]
                shares.append(codec.share(block if len(block) == codec.block else columns.cpu()))
            candidates = codec.candidates(targets[group], shares[-1])
            level, scale, offset, rounding = round_group(
                targets[group], within[group, group], costs[group], *candidates, codec.grid
            )
            targets[end:].addmm_(within[end:, group], rounding, alpha=-1)
            # The group is done, so its targets make way for its quantized values.
            torch.addcmul(offset, level, scale, out=targets[group])
            levels.append(level.to(torch.int16))
            scales.append(scale)
            offsets.append(offset)
        errors[panel] = columns[panel] - targets.to(columns.device)
    whole = QuantizedMatrix(
        torch.cat(levels).T,
        torch.stack(scales, 1),
        torch.stack(offsets, 1),
        torch.stack(shares).permute(2, 0, 1),
    )
    return _in_stored_order(whole.rows(slice(len(weights))), feedback.order.cpu(), codec)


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

    def __init__(
        self, hessian: Tensor, codecs: Sequence[Codec], dtype: torch.dtype = torch.float32
    ) -> None:
        # Factoring takes longer than rounding a sample of rows, so one order serves all codecs.
        order = _column_order(hessian.diagonal(), codecs)
        group = math.lcm(*(codec.group for codec in codecs))
        panel = group * max(1, _PANEL_COLUMNS // group)
        self.feedback = ErrorFeedback(hessian, order, panel, dtype)

    def quantize(
        self, weights: Tensor, codec: Codec, output_hessian: Tensor | None = None, threads: int = 1
    ) -> QuantizedMatrix:
        """Quantizes one matrix with GPTQ, onto the CPU. Threads split its rows.

        Given a Hessian of the outputs, later rows also make up for the errors of earlier ones. That
        is the idea of YAQA (Tseng et al. 2025, arXiv:2505.22988), in a few large steps.
        """
        if output_hessian is None:
            round_rows = partial(_round_rows, feedback=self.feedback, codec=codec)
            with ThreadPoolExecutor(threads) as pool:
                in_turn = pool.map if threads > 1 else map
                return QuantizedMatrix.stacked(list(in_turn(round_rows, weights.split(_ROWS))))
        order = output_hessian.diagonal().argsort(descending=True, stable=True)
        feedback = ErrorFeedback(output_hessian, order, -(-len(order) // _ROW_PANELS))
        weights = weights[order].float()
        errors = torch.empty_like(weights)
        parts: list[QuantizedMatrix] = []
        for panel in feedback.panels:
            targets = feedback.targets(panel, weights, errors)
            parts.append(self.quantize(targets, codec, threads=threads))
            errors[panel] = weights[panel] - parts[-1].dequantized().to(weights.device)
        return QuantizedMatrix.stacked(parts).rows(order.argsort().cpu())
