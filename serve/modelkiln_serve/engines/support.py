"""Tells which models a device can run or batch. It loads no runtime, so any process may ask."""

import platform
from pathlib import Path

from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.settings import Format, StateKind, Task
from modelkiln_serve.model.task import TASKS

_CPU_INFO = Path("/proc/cpuinfo")


def _cpu_has_paged_attention() -> bool:
    """Tells whether the CPU is x86-64, or Arm with SVE, which Apple's chips lack.

    OpenVINO has paged attention only for those.
    """
    if platform.machine().lower() in ("x86_64", "amd64"):
        return True
    return _CPU_INFO.is_file() and "sve" in _CPU_INFO.read_text(errors="replace").split()


def why_sequential(
    format: Format, device: str, task: Task, state: StateKind | None = None
) -> str | None:
    """Says why a model's requests must run one at a time, or returns None if they can batch."""
    if format != "openvino" or TASKS[task].is_encoder:
        return None
    if state == "ssm":
        return "OpenVINO's continuous batching loses the state of Mamba layers"
    if (parsed := Device.parse(device)).is_npu:
        return "an NPU has no continuous batching"
    if parsed.kind == "CPU" and not _cpu_has_paged_attention():
        return "OpenVINO's continuous batching needs an x86-64 CPU, or Arm with SVE"
    return None


def state_properties(state: StateKind | None, device: str) -> dict[str, str]:
    """Returns the properties that make OpenVINO run Mamba layers in float32 on a CPU.

    It takes bfloat16 where a CPU has that, and Mamba's slow decays then round away.
    """
    on_cpu = Device.parse(device).kind == "CPU"
    return {"INFERENCE_PRECISION_HINT": "f32"} if state == "ssm" and on_cpu else {}


def require_support(format: Format, device: str, task: Task) -> None:
    if reason := Device.parse(device).why_not(task):
        raise InputError(reason)
    if task == "vision" and (reason := why_sequential(format, device, task)):
        raise MachineError(f"a vision model must be batched, and {reason}; use --format gguf")
