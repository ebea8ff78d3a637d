"""Describes how each server is started and probed in a pod."""

from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

from modelkiln.kubernetes.options import DeployOptions, ServerName
from modelkiln.repository.consumers import consumers_of
from modelkiln.repository.consumers.llama_server import LlamaServer, llama_server_flags
from modelkiln.repository.consumers.ovms import OpenVinoModelServer
from modelkiln.repository.consumers.ovms_graph import minimum_release
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.configs.ovms import CONFIG_FILE
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.manifest import Manifest

MODELS = "/models"
_FIRST_OVMS_WITH_A_KEY = "2025.4"


class Server(NamedTuple):
    image: str
    command: list[str]
    """The container's command, or none if the image's entry point is the server."""
    arguments: list[str]
    key_variable: str
    ready_route: str
    live_route: str
    notes: tuple[str, ...] = ()


def device_in_pod(manifest: Manifest) -> str:
    """Returns the device's name in a pod, which sees only its own GPUs, numbered from 0."""
    device = Device.parse(manifest.device)
    if device.kind != "GPU":
        return device.name
    gpus = ",".join(f"GPU.{index}" for index in range(len(device.members)))
    return f"HETERO:{gpus}" if device.is_split else "GPU"


def _bundled(manifest: Manifest, options: DeployOptions, cpus: int) -> Server:
    arguments = ["serve", MODELS, "--host", str(options.host), "--port", str(options.port)]
    arguments += ["--device", device_in_pod(manifest), "--set", f"serve.threads={cpus}"]
    image, routes = options.server_image or options.image, ("/v2/health/ready", "/v2/health/live")
    return Server(image, ["modelkiln"], arguments, "MODELKILN_API_KEY", *routes)


def _image_of(name: str, manifest: Manifest, options: DeployOptions, example: str) -> str:
    if name not in (consumer.name for consumer in consumers_of(manifest)):
        reason = manifest.left_out.get(name, f"it does not take the format {manifest.format}")
        raise InputError(f"{name} cannot serve {manifest.served_name}: {reason}")
    if not options.server_image:
        raise InputError(f"give --server-image, the image of {name}, such as {example}")
    return options.server_image


def _ovms(manifest: Manifest, options: DeployOptions, cpus: int) -> Server:
    name, release = OpenVinoModelServer.name, max(minimum_release(manifest), _FIRST_OVMS_WITH_A_KEY)
    tag = release if manifest.device == "CPU" else f"{release}-gpu"  # It has the NPU's driver too.
    image = _image_of(name, manifest, options, f"openvino/model_server:{tag}")
    if manifest.device.removesuffix(".0") != device_in_pod(manifest):
        raise InputError(
            f"the graph of {manifest.served_name} names {manifest.device}, which in a pod is "
            f"{device_in_pod(manifest)}; export it for that, or use --server modelkiln"
        )
    arguments = ["--config_path", f"{MODELS}/{CONFIG_FILE}", "--rest_port", str(options.port)]
    arguments += ["--rest_bind_address", str(options.host)]
    # Its /v2/health/ready says yes even if the model failed to load.
    ready = f"/v2/models/{quote(manifest.name, safe='')}/ready"
    notes = (
        f"{name} must be {release} or later; before {_FIRST_OVMS_WITH_A_KEY} it ignores the key.",
        "Its routes are under /v3, and it knows the model by its name without the variant.",
    )
    return Server(image, [], arguments, "API_KEY", ready, "/v2/health/live", notes)


def _llama_server(manifest: Manifest, options: DeployOptions, cpus: int) -> Server:
    tag = "server" if manifest.device == "CPU" else "server-cuda"
    image = _image_of(LlamaServer.name, manifest, options, f"ghcr.io/ggml-org/llama.cpp:{tag}")
    folder = f"{MODELS}/{manifest.location}"
    projector = manifest.projector and f"{folder}/{manifest.projector}"
    in_pod = manifest.model_copy(update={"device": device_in_pod(manifest), "projector": projector})
    arguments = ["--model", f"{folder}/{manifest.entrypoint}"]
    arguments += llama_server_flags(in_pod, options.port)
    arguments += ["--host", str(options.host), "--threads", str(cpus)]
    return Server(image, [], arguments, "LLAMA_API_KEY", "/health", "/health")


SERVERS: dict[ServerName, Callable[[Manifest, DeployOptions, int], Server]] = {
    "modelkiln": _bundled,
    "ovms": _ovms,
    "llama-server": _llama_server,
}
