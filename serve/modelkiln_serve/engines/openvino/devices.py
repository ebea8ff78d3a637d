"""The devices that OpenVINO can use, and what a device string needs of them."""

from functools import cache

import openvino

from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.model.settings import KvCache

_COMBINERS = ("AUTO", "HETERO")


@cache
def _core() -> openvino.Core:
    return openvino.Core()


def list_devices() -> dict[str, str]:
    core = _core()
    return {
        name: str(core.get_property(name, "FULL_DEVICE_NAME")).strip()
        for name in core.available_devices
    }


def members(device: str) -> list[str]:
    """The present devices that a device string stands for. All that it lists must be present."""
    present = list(_core().available_devices)
    if device == "AUTO":
        # OpenVINO never picks the NPU on its own.
        return [name for name in present if name.startswith("GPU")][:1] or ["CPU"]
    combiner, _, listed = device.partition(":")
    found = []
    for name in listed.split(",") if combiner in _COMBINERS and listed else [device]:
        # A lone GPU is listed as GPU, and the first of several as GPU.0.
        spellings = (name, f"{name}.0", name.removesuffix(".0"))
        match = next((spelling for spelling in spellings if spelling in present), None)
        if match is None:
            raise MachineError(
                f"OpenVINO has no device {name!r} here; it has {', '.join(present)}. "
                "Choose one of those, or install the device's driver"
            )
        found.append(match)
    return found


def require_device(device: str) -> str:
    descriptions = list_devices()
    return ", ".join(descriptions[name] for name in members(device))


def device_memory(device: str) -> int | None:
    core, first = _core(), members(device)[0]
    if first.startswith("GPU") and "DISCRETE" in str(core.get_property(first, "DEVICE_TYPE")):
        return int(core.get_property(first, "GPU_DEVICE_TOTAL_MEM_SIZE"))
    return None


def cache_properties(kv_cache: KvCache, device: str) -> dict[str, str]:
    """What makes the runtime keep its KV cache in this precision, whatever the IR asks for."""
    if not device.startswith("NPU"):
        return {"KV_CACHE_PRECISION": "u8" if kv_cache == "q8" else "f16"}
    if kv_cache == "q8":
        raise InputError("serve.kv_cache cannot be q8 on an NPU; leave it out")
    return {}
