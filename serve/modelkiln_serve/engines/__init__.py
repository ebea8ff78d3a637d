"""Passes each call to the runtime that serves a format. A runtime loads on its first use."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.common.telemetry import telemetry_off
from modelkiln_serve.engines.base import Engine, Tokenizer
from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.spec import ModelSpec

if TYPE_CHECKING:
    from modelkiln_serve.engines.encoder import Encoder
    from modelkiln_serve.engines.scoring import Scorer


class Runtime(Protocol):
    """Lists the functions that each engine's `runtime` module must have."""

    def list_devices(self) -> dict[str, str]: ...
    def require_device(self, device: str) -> str: ...
    def resolve_device(self, device: str) -> str: ...
    def device_memory(self, device: str) -> int | None: ...
    def memory_limit(self, device: str) -> int | None: ...
    def load_tokenizer(self, path: Path) -> Tokenizer: ...
    def load_engine(self, spec: ModelSpec, threads: int | None) -> Engine: ...
    def load_encoder(self, spec: ModelSpec, threads: int | None) -> "Encoder": ...
    def load_scorer(self, spec: ModelSpec) -> "Scorer": ...
    def served_logprobs(self, spec: ModelSpec, tokens: list[int]) -> list[float] | None: ...


class _Entry(NamedTuple):
    module: str
    library: str
    install: str


_RUNTIMES: dict[Format, _Entry] = {
    "gguf": _Entry(
        "modelkiln_serve.engines.llamacpp.runtime", "llama_cpp", 'pip install ".[gguf]"'
    ),
    "openvino": _Entry(
        "modelkiln_serve.engines.openvino.runtime", "openvino_genai", "pip install ."
    ),
}


def require_library(format: Format) -> None:
    """Checks that the format's runtime is installed, without loading it."""
    entry = _RUNTIMES[format]
    if find_spec(entry.library) is None:
        raise MachineError(
            f"{format} models need {entry.library}, which is not installed; "
            f"run `{entry.install}` in modelkiln's folder"
        )


def _runtime(format: Format) -> Runtime:
    require_library(format)
    with telemetry_off():
        return cast(Runtime, import_module(_RUNTIMES[format].module))


def list_devices(format: Format) -> dict[str, str]:
    """Describes each device that the format's runtime can use here, by name."""
    return _runtime(format).list_devices()


def require_device(format: Format, device: str) -> str:
    """Describes the device, or raises MachineError if it is absent: nothing falls back."""
    return _runtime(format).require_device(device)


def resolve_device(format: Format, device: str) -> str:
    """Returns the device that would really run, so never AUTO. Raises MachineError if absent."""
    return device if device == "CPU" else _runtime(format).resolve_device(device)


def memory_limit(format: Format, device: str) -> int | None:
    """Returns the most that its driver gives out: for an integrated GPU, a part of the host's."""
    return None if device == "CPU" else _runtime(format).memory_limit(device)


def device_memory(format: Format, device: str) -> int | None:
    """Returns the bytes of the device's own memory, or None if it uses the host's."""
    # The answer for a CPU is known, and asking would load the runtime into the server's front.
    return None if device == "CPU" else _runtime(format).device_memory(device)


def load_tokenizer(format: Format, path: Path) -> Tokenizer:
    """Loads the tokenizer that the server uses for this GGUF file or IR folder."""
    return _runtime(format).load_tokenizer(path)


def load_engine(spec: ModelSpec, threads: int | None = None) -> Engine:
    runtime = _runtime(spec.format)
    runtime.require_device(spec.device)
    return runtime.load_engine(spec, threads)


def load_scorer(spec: ModelSpec) -> "Scorer":
    """Loads what gives the logits of a prompt's places, as it does for a request with `echo`."""
    runtime = _runtime(spec.format)
    runtime.require_device(spec.device)
    return runtime.load_scorer(spec)


def served_logprobs(spec: ModelSpec, tokens: list[int]) -> list[float] | None:
    """Scores each token but the first as replies do, or returns None if the scorer does so too."""
    return _runtime(spec.format).served_logprobs(spec, tokens)


def load_encoder(spec: ModelSpec, threads: int | None = None) -> "Encoder":
    """Loads a model for the task `embeddings` or `rerank`."""
    runtime = _runtime(spec.format)
    runtime.require_device(spec.device)
    return runtime.load_encoder(spec, threads)
