"""A job: llama.cpp's own quantizer."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from pipeline.formats.gguf.native_log import captured_log
from serve.engines.cores import usable_cores


def quantize(source: Path, output: Path, file_type: int) -> None:
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = file_type
    parameters.nthread = usable_cores()
    with captured_log() as log:
        paths = os.fsencode(source), os.fsencode(output)
        failed = llama_cpp.llama_model_quantize(*paths, ctypes.byref(parameters))
    print("".join(log))
    if failed:
        raise RuntimeError("".join(log[-2:]).strip())
