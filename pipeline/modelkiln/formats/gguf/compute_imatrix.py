"""Computes an importance matrix from the source, and writes it in llama.cpp's format."""

from pathlib import Path

import numpy as np
import torch

from modelkiln.formats.gguf.imatrix_file import Sums, write_imatrix
from modelkiln.formats.gguf.writer import float_tensors
from modelkiln.quantize.importance import activation_sq_sums
from modelkiln.quantize.inputs import Windows
from modelkiln.quantize.matching import find_matrices
from modelkiln.source.model import SourceModel
from modelkiln.source.spec import SourceSpec


def compute(source: SourceSpec, ids: Windows, text: str, unquantized: Path, output: Path) -> None:
    """Writes an importance matrix to `output`. `text` is the dataset name that it records."""
    model, windows = SourceModel.open(source, exact=False), torch.tensor(ids)
    squares = activation_sq_sums(model, windows)
    sums: Sums = {}
    for name, matrices in find_matrices(model, float_tensors(unquantized)).items():
        unseen = np.zeros(matrices[0].columns), 0
        if any(matrix.weight_id in squares for matrix in matrices):
            rows, counts = zip(*(squares.get(m.weight_id, unseen) for m in matrices), strict=True)
            sums[name] = np.array(rows, np.float32), np.array(counts, np.float32)[:, None]
    write_imatrix(output, sums, text, *windows.shape)
