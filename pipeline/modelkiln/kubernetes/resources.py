"""Derives a pod's requests and limits from what the gates measured."""

import math

from modelkiln.kubernetes.options import DeployOptions
from modelkiln.repository.consumers.llama_server import CHECKPOINTS
from modelkiln.repository.consumers.ovms_graph import cache_gib
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.task import TASKS

# The names that each vendor's device plugin gives, by format and kind of device.
_DEVICE_RESOURCES = {
    ("openvino", "GPU"): "gpu.intel.com/i915",
    ("openvino", "NPU"): "npu.intel.com/accel",
    ("gguf", "GPU"): "nvidia.com/gpu",
}
_MOST_CPUS = 8
# `fit` leaves out request bodies and the kernels that OpenVINO gathers, and a pod has no swap.
_MARGIN_SHARE, _MARGIN_BYTES = 0.15, 512 * 2**20


def mebibytes(size: float) -> str:
    return f"{math.ceil(size / 2**20)}Mi"


def cpus_of(manifest: Manifest, options: DeployOptions) -> int:
    """Returns `--cpus`, or else the threads that `smoke` measured the speed with, up to eight."""
    smoke = manifest.gate("smoke")
    return options.cpus or min(int(smoke.figures.get("threads", 2)) if smoke else 2, _MOST_CPUS)


def _memory(manifest: Manifest, options: DeployOptions) -> float:
    """Returns the pod's memory: `--memory`, or else what `fit` found plus a margin.

    A GPU's model counts in full, since an integrated GPU uses the host's memory, and a card is
    filled through it.
    """
    fit = manifest.gate("fit")
    needed = int(fit.figures.get("total_bytes", 0)) if fit else 0
    if not needed and not options.memory:
        raise InputError(f"the fit gate of {manifest.served_name} did not run; give --memory")
    if options.server == "ovms" and not TASKS[manifest.task].is_encoder:
        needed += cache_gib(manifest) * 2**30 - manifest.serving.kv_cache_bytes
    if options.server == "llama-server" and fit:
        figures = fit.figures
        needed += CHECKPOINTS * figures.get("irreversible_bytes", figures.get("state_bytes", 0))
    # Only a GGUF's figures tell what part of a GPU's model the host must hold.
    least = needed if manifest.device == "CPU" else fit.figures.get("host_bytes", 0) if fit else 0
    if options.memory and options.memory < least:
        raise InputError(
            f"--memory is {format_size(options.memory)}, and {manifest.served_name} needs "
            f"{format_size(least)}; give more, or export it with a smaller serve.context"
        )
    return options.memory or max(needed, least) * (1 + _MARGIN_SHARE) + _MARGIN_BYTES


def _devices(manifest: Manifest, options: DeployOptions) -> dict[str, str]:
    device = Device.parse(manifest.device)
    if device.kind is None:
        raise InputError(
            f"{manifest.served_name} is for {manifest.device}, which is no one kind of device that "
            "a pod could ask for; export it for a CPU, GPU or NPU"
        )
    if device.kind == "CPU":
        if options.device_resource or options.device_group:
            option = "--device-resource" if options.device_resource else "--device-group"
            raise InputError(f"{manifest.served_name} runs on the CPU; drop {option}")
        return {}
    name = options.device_resource or _DEVICE_RESOURCES[manifest.format, device.kind]
    return {name: str(len(device.members))}


def device_notes(manifest: Manifest, options: DeployOptions) -> list[str]:
    """Says what the nodes may need that an artifact cannot tell."""
    notes, name = [], next(iter(_devices(manifest, options)), None)
    if name == _DEVICE_RESOURCES["openvino", "GPU"] and not options.device_resource:
        notes.append(
            "For an Intel GPU with the xe driver, such as Arc B or Lunar Lake, give "
            "--device-resource gpu.intel.com/xe."
        )
    # NVIDIA's device files are open to everyone.
    if name and not name.startswith("nvidia.com/") and not options.device_group:
        notes.append(
            "The server is not root, so it may not be able to open the device. Give --device-group "
            "the id that `getent group render` shows on the nodes, unless their container runtime "
            "sets device_ownership_from_security_context."
        )
    return notes


def server_resources(manifest: Manifest, options: DeployOptions) -> dict[str, dict[str, str]]:
    """Returns the server's requests and limits. They are equal, so that it is evicted late."""
    limits = {
        "cpu": str(cpus_of(manifest, options)),
        "memory": mebibytes(_memory(manifest, options)),
    }
    limits |= _devices(manifest, options)
    disk = {"ephemeral-storage": mebibytes(manifest.total_bytes + _MARGIN_BYTES)}
    return {"requests": limits | disk, "limits": limits}
