"""A job: loads a GGUF in the real runtime, and sees which tensors it takes."""

import ctypes
import os
import re
from pathlib import Path

import llama_cpp

from modelkiln.formats.gguf.native_log import captured_log
from modelkiln.formats.inspecting import RuntimeView
from modelkiln_serve.engines import list_devices
from modelkiln_serve.engines.llamacpp.devices import runtime_build
from modelkiln_serve.engines.llamacpp.loading import load_model
from modelkiln_serve.model.files import projector_of
from modelkiln_serve.model.gguf_header import GgufTensor, read_gguf, tensor_types

_TAKEN = re.compile(r"create_tensor: loading tensor (\S+)")
_IGNORED = re.compile(r"model has unused tensor (\S+)")
_CHUNK_BLOCKS = 2**18


def _is_finite(tensor: GgufTensor) -> bool:
    """Checks a tensor for NaN and infinity through ggml, which knows each type's layout."""
    validate = llama_cpp.llama_cpp._lib.ggml_validate_row_data
    validate.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]
    validate.restype = ctypes.c_bool
    kind, block_bytes = next((k, t[2]) for k, t in tensor_types().items() if t[0] == tensor.type)
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, tensor.size, step := _CHUNK_BLOCKS * block_bytes):
            chunk = file.read(min(step, tensor.size - start))
            if not validate(kind, chunk, len(chunk)):
                return False
    return True


def _try_loading(path: Path) -> tuple[bool, str]:
    """Loads a GGUF on the CPU, and returns whether that worked, and llama.cpp's log."""
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers = 0
    parameters.use_extra_bufts = False
    with captured_log() as lines:
        loaded = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
    return bool(loaded), "".join(lines)


def inspect(path: Path) -> RuntimeView:
    tensors, projector = read_gguf(path).tensors, projector_of(path)
    scanned = tensors + (read_gguf(projector).tensors if projector else [])
    # A clamp's bound may be infinite.
    scanned = [tensor for tensor in scanned if not tensor.name.endswith(("_min", "_max"))]
    loaded, log = _try_loading(path)
    view = RuntimeView(non_finite=[tensor.name for tensor in scanned if not _is_finite(tensor)])
    if not loaded:
        reason = re.search(r"error loading model: (.*)", log)
        view.error = reason[1] if reason else log.strip().rpartition("\n")[2]
    # After any other error it stopped halfway, and the rest were never asked for.
    if loaded or "wrong number of tensors" in log:
        taken = set(_TAKEN.findall(log)) - set(_IGNORED.findall(log))
        view.unconsumed = [tensor.name for tensor in tensors if tensor.name not in taken]
    return view


def sliding_window(path: Path) -> int:
    """Returns the sliding window that llama.cpp applies, whatever the metadata says, or 0."""
    model = load_model(path, "CPU")
    return int(llama_cpp.llama_model_n_swa(model))


def describe_runtime() -> dict[str, object]:
    features = llama_cpp.llama_print_system_info().decode()
    enabled = " ".join(re.findall(r"(\w+) = 1", features))
    return {"devices": list_devices("gguf"), "features": enabled, "build": runtime_build()}
