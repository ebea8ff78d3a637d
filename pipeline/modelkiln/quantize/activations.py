"""How large each input of each matrix is: all that the stock quantizers ask of a calibration."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.layerwise import BATCH, Walk
from modelkiln.quantize.matmul_hook import Site
from modelkiln.stages.children import report_progress


@torch.no_grad()  # type: ignore[untyped-decorator]
def input_squares(decoder: Decoder, windows: Tensor) -> dict[Site, tuple[NDArray[np.float32], int]]:
    """For each matrix in a layer, the sum of each input's squares, and the tokens summed."""
    found: dict[Site, tuple[NDArray[np.float32], int]] = {}

    def watch(site: Site, inputs: Tensor, weights: Tensor) -> Tensor:
        tokens = inputs.flatten(0, -2)
        squares, count = found.get(site, (np.float32(0), 0))
        found[site] = squares + tokens.float().square().sum(0).cpu().numpy(), count + len(tokens)
        return inputs @ weights.T

    walk = Walk(decoder, windows[0])
    with walk.outer():
        batches = [walk.embed(batch) for batch in windows.split(BATCH)]
    for index in range(len(decoder.layers)):
        report_progress(index, len(decoder.layers))
        with walk.layer(index):
            batches = [walk.run(index, hidden, watch) for hidden in batches]
    return found
