"""A job: runs llama.cpp's own quantizer."""

import ctypes
import math
import os
import re
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from modelkiln.formats.gguf.imatrix_file import Floats, importance_for
from modelkiln.formats.gguf.native_log import captured_log
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.model.gguf_header import read_gguf, tensor_types


def _terminated(struct: Any, entries: list[tuple[Any, ...]]) -> Any:
    """Builds a C array of the entries, terminated by a zeroed one."""
    return (struct * (len(entries) + 1))(*(struct(*entry) for entry in entries))


def _even_importance(source: Path, types: dict[str, str] | None) -> dict[str, Floats]:
    """Weighs all columns alike, for the chosen types that llama.cpp lays out only with weights."""
    return {
        tensor.name: np.ones((math.prod(tensor.shape[:-2]), tensor.shape[-1]), np.float32)
        for tensor in read_gguf(source).tensors
        if types and types.get(tensor.name, "").startswith(("IQ2", "IQ3"))
    }


def quantize(
    source: Path,
    output: Path,
    file_type: int,
    imatrix: Path | None = None,
    types: dict[str, str] | None = None,
    keeps_mxfp4: bool = False,
) -> None:
    """Quantizes a GGUF with llama.cpp. `types` overrides the type of the tensors that it names."""
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = file_type
    parameters.nthread = usable_cores()
    importance = importance_for(imatrix, source) if imatrix else _even_importance(source, types)
    if importance:
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(n.encode(), v.ctypes.data_as(floats), v.size) for n, v in importance.items()]
        parameters.imatrix = _terminated(llama_cpp.llama_model_imatrix_data, entries)
    if keeps_mxfp4:
        experts = (t.name for t in read_gguf(source).tensors if t.name.endswith("_exps.weight"))
        types = (types or {}) | dict.fromkeys(experts, "MXFP4")
    if types:
        numbers = {name: number for number, (name, _, _) in tensor_types().items()}
        patterns = [(f"^{re.escape(name)}$".encode(), numbers[t]) for name, t in types.items()]
        parameters.tt_overrides = _terminated(llama_cpp.llama_model_tensor_override, patterns)
    with captured_log() as log:
        paths = os.fsencode(source), os.fsencode(output)
        failed = llama_cpp.llama_model_quantize(*paths, ctypes.byref(parameters))
    print("".join(log))
    if failed:
        raise RuntimeError("".join(log[-2:]).strip())
