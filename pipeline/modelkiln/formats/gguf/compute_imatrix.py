"""A job: computes an importance matrix from the source, and writes it in llama.cpp's format."""

from pathlib import Path

import numpy as np
import torch

from modelkiln.formats.gguf.imatrix_file import Sums, write_imatrix
from modelkiln.formats.gguf.rewriter import float_tensors
from modelkiln.quantize.activations import activation_sq_sums
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.inputs import Calibration, Windows
from modelkiln.quantize.matching import find_matrices


def compute(calibration: Calibration, ids: Windows, unquantized: Path, output: Path) -> None:
    decoder = Decoder(calibration.folder, calibration.trust_remote_code)
    windows = torch.tensor(ids)
    squares = activation_sq_sums(decoder, windows)
    sums: Sums = {}
    for name, matrices in find_matrices(decoder, float_tensors(unquantized)).items():
        unseen = np.zeros(matrices[0].columns), 0
        if any(matrix.weight_id in squares for matrix in matrices):
            rows, counts = zip(*(squares.get(m.weight_id, unseen) for m in matrices), strict=True)
            sums[name] = np.array(rows, np.float32), np.array(counts, np.float32)[:, None]
    dataset = calibration.text.name if calibration.text else "sampled from the model"
    write_imatrix(output, sums, dataset, *windows.shape)
