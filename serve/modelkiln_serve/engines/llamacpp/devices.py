"""Lists the devices that this build of llama.cpp can use, from ggml's registry."""

import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp._ggml import libggml, libggml_base_path

from modelkiln_serve.common.errors import MachineError

_CPU, _DISCRETE_GPU, _INTEGRATED_GPU = 0, 1, 2  # enum ggml_backend_dev_type


class Device(NamedTuple):
    handle: int
    kind: int
    description: str


def _bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


# llama-cpp-python has no bindings for these.
_base = load_shared_library("ggml-base", libggml_base_path)
_handle, _size_pointer = ctypes.c_void_p, ctypes.POINTER(ctypes.c_size_t)
_count = _bind(libggml, "ggml_backend_dev_count", ctypes.c_size_t)
_get = _bind(libggml, "ggml_backend_dev_get", _handle, ctypes.c_size_t)
_kind = _bind(_base, "ggml_backend_dev_type", ctypes.c_int, _handle)
_description = _bind(_base, "ggml_backend_dev_description", ctypes.c_char_p, _handle)
_memory = _bind(_base, "ggml_backend_dev_memory", None, _handle, _size_pointer, _size_pointer)
_load_backend = _bind(libggml, "ggml_backend_load", _handle, ctypes.c_char_p)
_buffer_type = _bind(_base, "ggml_backend_dev_buffer_type", _handle, _handle)


@cache
def _devices() -> dict[str, Device]:
    llama_cpp.llama_backend_init()
    # llama-server loads it too. llama.cpp itself does so only if no backend is built in.
    if (backend := os.environ.get("GGML_BACKEND_PATH")) and not _load_backend(os.fsencode(backend)):
        raise MachineError(f"llama.cpp cannot load GGML_BACKEND_PATH, {backend}, as a backend")
    found = [
        Device(handle, _kind(handle), _description(handle).decode(errors="replace").strip())
        for handle in map(_get, range(_count()))
    ]
    gpus = [one for kind in (_DISCRETE_GPU, _INTEGRATED_GPU) for one in found if one.kind == kind]
    cpu = next(device for device in found if device.kind == _CPU)
    return {"CPU": cpu} | {f"GPU.{index}": gpu for index, gpu in enumerate(gpus)}


def list_devices() -> dict[str, str]:
    return {name: device.description for name, device in _devices().items()}


def find_device(name: str) -> Device:
    device = _devices().get("GPU.0" if name == "GPU" else name)
    if device is None:
        raise MachineError(
            f"llama.cpp has no device {name!r} here; it has {', '.join(_devices())}. Choose one "
            "of those, or for a GPU reinstall llama-cpp-python with CMAKE_ARGS for its backend "
            "(such as -DGGML_CUDA=on) and check the driver"
        )
    return device


def cpu_buffer_type() -> int:
    """Returns the handle by which llama.cpp knows the CPU's memory.

    A wheel holds ggml twice, so `ggml_backend_cpu_buffer_type` could give the other copy's handle.
    """
    handle: int = _buffer_type(find_device("CPU").handle)
    return handle


def require_device(device: str) -> str:
    return find_device(device).description


def resolve_device(device: str) -> str:
    find_device(device)
    return device


def memory_limit(device: str) -> int | None:
    if (found := find_device(device)).kind == _CPU:
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _memory(found.handle, ctypes.byref(free), ctypes.byref(total))
    return total.value or None


def device_memory(device: str) -> int | None:
    return memory_limit(device) if find_device(device).kind == _DISCRETE_GPU else None


def runtime_build() -> str:
    """Returns llama.cpp's commit, without the mark of a change that packaging leaves on it."""
    commit: bytes = _bind(_base, "ggml_commit", ctypes.c_char_p)()
    name = commit.decode().removesuffix("-dirty")
    return f"llama.cpp {name} (llama-cpp-python {llama_cpp.__version__})"
