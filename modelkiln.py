"""Turn a Hugging Face model into an OpenVINO IR or a GGUF that is proven to serve.

    report = modelkiln.export("HuggingFaceTB/SmolLM2-135M-Instruct", format="gguf")
    print(report.artifacts[0].served_name)

Each function does what the command of its name does. See docs/commands.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.progress import Progress
from serve.errors import GateError, InputError, KilnError, MachineError

if TYPE_CHECKING:
    from pipeline.api import export, list_artifacts, plan, remove, smoke, validate
    from pipeline.cache.command import cache
    from pipeline.doctor import doctor, prefetch
    from pipeline.publish import Signer, Verifier, publish, pull
    from pipeline.report import ArtifactReport, Report
    from pipeline.serving import serve

__all__ = [
    "ArtifactReport",
    "GateError",
    "InputError",
    "KilnError",
    "MachineError",
    "Progress",
    "Report",
    "Signer",
    "Verifier",
    "cache",
    "doctor",
    "export",
    "list_artifacts",
    "plan",
    "prefetch",
    "publish",
    "pull",
    "remove",
    "serve",
    "smoke",
    "validate",
]

# Loaded on first use, so that importing this module, and `--help`, take no time.
_HOMES = {
    "api": ("export", "list_artifacts", "plan", "remove", "smoke", "validate"),
    "cache.command": ("cache",),
    "doctor": ("doctor", "prefetch"),
    "publish": ("Signer", "Verifier", "publish", "pull"),
    "report": ("ArtifactReport", "Report"),
    "serving": ("serve",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"pipeline.{module}"), name)
    raise AttributeError(f"module 'modelkiln' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
