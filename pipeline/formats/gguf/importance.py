"""A job: computes an importance matrix from the source, and writes it in llama.cpp's format."""

from pathlib import Path

import numpy as np
import torch

from pipeline.formats.gguf.imatrix import Sums, write_imatrix
from pipeline.formats.gguf.rewriter import float_tensors
from pipeline.quantize.activity import input_squares
from pipeline.quantize.decoder import Decoder
from pipeline.quantize.inputs import Calibration, Windows
from pipeline.quantize.matching import find_matrices


def compute(calibration: Calibration, ids: Windows, floats: Path, output: Path) -> None:
    decoder = Decoder(calibration.folder, calibration.trust_remote_code)
    windows = torch.tensor(ids)
    squares = input_squares(decoder, windows)
    sums: Sums = {}
    for name, matrices in find_matrices(decoder, float_tensors(floats)).items():
        unseen = np.zeros(matrices[0].columns), 0
        if any(matrix.site in squares for matrix in matrices):
            rows, counts = zip(*(squares.get(m.site, unseen) for m in matrices), strict=True)
            sums[name] = np.array(rows, np.float32), np.array(counts, np.float32)[:, None]
    dataset = calibration.text.name if calibration.text else "sampled from the model"
    write_imatrix(output, sums, dataset, *windows.shape)
