"""Measures the size of each matrix's inputs, the only calibration that stock quantizers need."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modelkiln.quantize.inputs import BATCH
from modelkiln.quantize.matmul_hook import MatmulHook, WeightId
from modelkiln.source.model import SourceModel


@torch.no_grad()  # type: ignore[untyped-decorator]
def activation_sq_sums(
    model: SourceModel, windows: Tensor
) -> dict[WeightId, tuple[NDArray[np.float32], int]]:
    """Returns, for each matrix but the head, each input's sum of squares and the token count."""
    found: dict[WeightId, tuple[NDArray[np.float32], int]] = {}

    def watch(weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
        tokens = inputs.flatten(0, -2)
        squares, count = found.get(weight_id, (np.float32(0), 0))
        found[weight_id] = (
            squares + tokens.float().square().sum(0).cpu().numpy(),
            count + len(tokens),
        )
        return inputs @ weights.T

    def call(batch: Tensor) -> Callable[[], object]:
        ids = batch.to(model.device)
        return lambda: model.module.base_model(ids, use_cache=model.needs_cache)

    with MatmulHook(model.names, watch):
        model.run([call(batch) for batch in windows.split(BATCH)])
    return found
