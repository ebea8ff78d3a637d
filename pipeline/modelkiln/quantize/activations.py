"""How large each input of each matrix is: all that the stock quantizers ask of a calibration."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.layerwise import BATCH, LayerwiseRunner
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.stages.children import report_progress


@torch.no_grad()  # type: ignore[untyped-decorator]
def activation_sq_sums(
    decoder: Decoder, windows: Tensor
) -> dict[WeightId, tuple[NDArray[np.float32], int]]:
    """For each matrix in a layer, the sum of each input's squares, and the tokens summed."""
    found: dict[WeightId, tuple[NDArray[np.float32], int]] = {}

    def watch(weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
        tokens = inputs.flatten(0, -2)
        squares, count = found.get(weight_id, (np.float32(0), 0))
        found[weight_id] = (
            squares + tokens.float().square().sum(0).cpu().numpy(),
            count + len(tokens),
        )
        return inputs @ weights.T

    runner = LayerwiseRunner(decoder, windows[0])
    with runner.outer():
        batches = [runner.embed(*batch) for batch in enumerate(windows.split(BATCH))]
    for index in range(len(decoder.layers)):
        report_progress(index, len(decoder.layers))
        with runner.layer(index):
            batches = [runner.run(index, *batch, watch) for batch in enumerate(batches)]
    return found
