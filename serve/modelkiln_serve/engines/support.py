"""Which models a device can batch or run here. It loads no runtime, so any process may ask."""

import platform
from pathlib import Path

from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.settings import Format, Task
from modelkiln_serve.model.shape import ModelShape
from modelkiln_serve.model.task import TASKS

_CPU_INFO = Path("/proc/cpuinfo")


def _cpu_has_paged_attention() -> bool:
    """OpenVINO has the operation for x86-64, and for Arm with SVE, which Apple's chips lack."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return True
    return _CPU_INFO.is_file() and "sve" in _CPU_INFO.read_text(errors="replace").split()


def why_sequential(format: Format, device: str, task: Task) -> str | None:
    """Why its requests run one at a time, if they must."""
    if format != "openvino" or TASKS[task].is_encoder:
        return None
    if (parsed := Device.parse(device)).is_npu:
        return "an NPU has no continuous batching"
    if parsed.kind == "CPU" and not _cpu_has_paged_attention():
        return "OpenVINO's continuous batching needs an x86-64 CPU, or Arm with SVE"
    return None


def why_not_batched(format: Format, device: str, shape: ModelShape) -> str | None:
    """The same, with the reasons that lie in the model."""
    if format == "openvino" and shape.caches.state and not shape.caches.kv_layers:
        return "OpenVINO's continuous batching needs attention layers, and this model has none"
    return why_sequential(format, device, shape.task)


def require_support(format: Format, device: str, task: Task) -> None:
    if reason := Device.parse(device).why_not(task):
        raise InputError(reason)
    if task == "vision" and (reason := why_sequential(format, device, task)):
        raise MachineError(f"a vision model must be batched, and {reason}; use --format gguf")
