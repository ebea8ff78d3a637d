"""Opens a GGUF file with llama.cpp, and turns the library's log into error messages."""

import ctypes
import logging
import os
from collections import deque
from pathlib import Path
from typing import Any

import llama_cpp

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.llamacpp.devices import cpu_buffer_type, find_device
from modelkiln_serve.model.gguf_header import GgufHeader, read_gguf
from modelkiln_serve.model.settings import KvCache, Serving
from modelkiln_serve.model.shape import ROPE_SWITCH_KEY, gguf_rope_switch
from modelkiln_serve.model.split import EXPERT_TENSORS, WHOLE, Split

log = logging.getLogger("modelkiln.llama")

CACHE_TYPES: dict[KvCache, int] = {"f16": llama_cpp.GGML_TYPE_F16, "q8": llama_cpp.GGML_TYPE_Q8_0}

_WARNING, _ERROR = 3, 4  # enum ggml_log_level
_errors: deque[str] = deque(maxlen=4)


def _on_log(level: int, text: bytes, _: object) -> None:
    if level in (_WARNING, _ERROR):
        line = text.decode(errors="replace").strip()
        log.debug("%s", line)
        if level == _ERROR:
            _errors.append(line)


log_callback = llama_cpp.llama_log_callback(_on_log)


def take_errors() -> str:
    """Returns the errors that llama.cpp has logged since the last call, as it returns no reason."""
    text = "; ".join(_errors) or "llama.cpp gave no reason"
    _errors.clear()
    return text


def has_amx_kernels() -> bool:
    """Tells whether this build has AMX kernels.

    They crash on any batch when GCC 12.2 or older builds them (llama.cpp issue 20824).
    """
    return b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info()


def _rope_overrides(header: GgufHeader, context: int) -> Any:
    """Keeps LongRoPE's short factors where no request can pass its switch.

    llama.cpp takes the long ones if the pool of all requests is longer than the switch.
    """
    entries = (llama_cpp.llama_model_kv_override * 2)()  # The list ends with an empty key.
    if context <= (gguf_rope_switch(header) or 0):
        entries[0].tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT
        entries[0].key = f"{header.metadata['general.architecture']}.{ROPE_SWITCH_KEY}".encode()
        entries[0].value.val_i64 = 2**31 - 1
    return entries


class _Placement(ctypes.Structure):
    """Binds llama.h's `llama_model_tensor_buft_override`, which llama-cpp-python does not."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_on_the_cpu(layers: int) -> Any:
    """Returns the placements that llama-server makes of `--n-cpu-moe`, ended by an empty one."""
    patterns = (rf"blk\.{layer}{EXPERT_TENSORS}".encode() for layer in range(layers))
    return (_Placement * (layers + 1))(*(_Placement(one, cpu_buffer_type()) for one in patterns))


def _is_quantized(header: GgufHeader) -> bool:
    return any(tensor.type not in ("F32", "F16", "BF16") for tensor in header.tensors)


def load_model(
    path: Path, device: str, serving: Serving | None = None, *, vocab_only: bool = False
) -> Any:
    """Loads a GGUF onto `device`, split as `serving` says, and returns its `llama_model` pointer.

    Free it with `llama_model_free`.
    """
    llama_cpp.llama_log_set(log_callback, None)
    _errors.clear()
    handle, on_gpu = find_device(device).handle, device != "CPU"
    header = None if vocab_only else read_gguf(path)
    split = Split(serving.gpu_layers, serving.cpu_expert_layers) if serving and on_gpu else WHOLE
    # The list ends with a null. An empty one keeps a GPU build off its GPUs.
    devices = (ctypes.c_void_p * 2)(handle if on_gpu else None, None)
    params = llama_cpp.llama_model_default_params()
    params.devices = ctypes.cast(devices, ctypes.c_void_p)
    params.n_gpu_layers = (split.gpu_layers or -1) if on_gpu else 0
    placements = _experts_on_the_cpu(split.cpu_expert_layers)
    params.tensor_buft_overrides = ctypes.cast(placements, ctypes.c_void_p)
    params.vocab_only = vocab_only
    if header and serving:
        params.kv_overrides = _rope_overrides(header, serving.context)
    # One switch covers AMX and the other repacked weights. `make install` builds without AMX.
    params.use_extra_bufts = not has_amx_kernels()
    # Mapped weights that are then repacked for the CPU would be resident twice. Floats are not
    # repacked, and mapping them lets an unquantized file be larger than the memory.
    if (not on_gpu or split != WHOLE) and (not header or _is_quantized(header)):
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise GateError(f"llama.cpp cannot load {path}: {take_errors()}")
    return model
