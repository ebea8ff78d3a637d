"""Lists OpenVINO's devices, and resolves a device string into devices and their properties."""

from functools import cache
from typing import Any

import openvino

from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.settings import KvCache


@cache
def _core() -> openvino.Core:
    return openvino.Core()


def list_devices() -> dict[str, str]:
    core = _core()
    return {
        name: str(core.get_property(name, "FULL_DEVICE_NAME")).strip()
        for name in core.available_devices
    }


def _is_discrete(name: str) -> bool:
    return name.startswith("GPU") and "DISCRETE" in str(_core().get_property(name, "DEVICE_TYPE"))


def _listed_name(name: str) -> str:
    """Returns OpenVINO's spelling of a device's name, or raises MachineError if it is absent."""
    present = list(_core().available_devices)
    # A lone GPU is listed as GPU, and the first of several as GPU.0.
    for spelling in (name, f"{name}.0", name.removesuffix(".0")):
        if spelling in present:
            return spelling
    raise MachineError(
        f"OpenVINO has no device {name!r} here; it has {', '.join(present)}. "
        "Choose one of those, or install the device's driver"
    )


def resolve_device(device: str) -> str:
    """Resolves a device string to the device that will be used.

    Every device that it lists must be present, even where only the first is used.
    """
    parsed = Device.parse(device)
    for name in parsed.listed:
        _listed_name(name)
    if parsed.listed:
        return parsed.name
    # OpenVINO's own order, in which the NPU is never picked.
    gpus = [name for name in _core().available_devices if name.startswith("GPU")]
    return str(max(gpus, key=_is_discrete, default="CPU"))


def members(device: str) -> list[str]:
    """Returns the devices that will compute, under OpenVINO's names for them."""
    return list(map(_listed_name, Device.parse(resolve_device(device)).members))


def require_device(device: str) -> str:
    descriptions = list_devices()
    return ", ".join(descriptions[name] for name in members(device))


def memory_limit(device: str) -> int | None:
    """Returns the total memory of the device's GPUs, or None unless all members are GPUs."""
    names = members(device)
    if not all(name.startswith("GPU") for name in names):
        return None
    return sum(int(_core().get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE")) for name in names)


def device_memory(device: str) -> int | None:
    """Returns the memory that a device has apart from the host's, or None if it shares that."""
    return memory_limit(device) if all(map(_is_discrete, members(device))) else None


def compute_properties(device: str, threads: int | None) -> dict[str, Any]:
    if device.startswith("HETERO"):
        return {"MODEL_DISTRIBUTION_POLICY": "PIPELINE_PARALLEL"}
    return {"INFERENCE_NUM_THREADS": threads} if threads and device == "CPU" else {}


def cache_properties(kv_cache: KvCache, device: str) -> dict[str, str]:
    """Returns the properties that set the KV cache's precision, whatever the IR asks for."""
    if not Device.parse(device).is_npu:
        return {"KV_CACHE_PRECISION": "u8" if kv_cache == "q8" else "f16"}
    if kv_cache == "q8":
        raise InputError("serve.kv_cache cannot be q8 on an NPU; leave it out")
    return {}
