"""Reads the norms of a GGUF that the solver may rescale."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.model.gguf_header import read_gguf


def read_norms(path: Path) -> dict[str, NDArray[np.float32]]:
    tensors = read_gguf(path).tensors
    # Layers that predict further tokens feed the head too, through norms of their own.
    shares_head = any(".nextn." in tensor.name for tensor in tensors)
    return {
        t.name: np.fromfile(t.file, np.float32, t.shape[0], offset=t.offset)
        for t in tensors
        if t.name.endswith("norm.weight") and t.type == "F32" and len(t.shape) == 1
        if t.name.startswith("blk.") or not shares_head
    }


def has_rescaled_norms(unquantized: Path, solved: Path) -> bool:
    written = read_norms(solved)
    return not all(np.array_equal(v, written[name]) for name, v in read_norms(unquantized).items())
