"""Turn a Hugging Face model into an OpenVINO IR or a GGUF that is proven to serve.

    report = modelkiln.export("HuggingFaceTB/SmolLM2-135M-Instruct", format="gguf")
    print(report.artifacts[0].served_name)

Each function does what the command of its name does. See docs/commands.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from modelkiln.common.progress import Progress
from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError

if TYPE_CHECKING:
    from modelkiln.commands.cache import cache
    from modelkiln.commands.compare import compare
    from modelkiln.commands.deploy import deploy
    from modelkiln.commands.doctor import doctor
    from modelkiln.commands.eval import eval
    from modelkiln.commands.export import export
    from modelkiln.commands.keep import keep
    from modelkiln.commands.list_artifacts import list_artifacts
    from modelkiln.commands.plan import plan
    from modelkiln.commands.prefetch import prefetch
    from modelkiln.commands.publish import publish
    from modelkiln.commands.pull import pull
    from modelkiln.commands.recommend import recommend
    from modelkiln.commands.remove import remove
    from modelkiln.commands.repair import repair
    from modelkiln.commands.rollback import rollback
    from modelkiln.commands.serve import serve
    from modelkiln.commands.smoke import smoke
    from modelkiln.commands.validate import validate
    from modelkiln.destinations.signing import Signer, Verifier
    from modelkiln.reports.report import ArtifactReport, Report

    __version__: str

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
    "compare",
    "deploy",
    "doctor",
    "eval",
    "export",
    "keep",
    "list_artifacts",
    "plan",
    "prefetch",
    "publish",
    "pull",
    "recommend",
    "remove",
    "repair",
    "rollback",
    "serve",
    "smoke",
    "validate",
]

# Loaded on first use, so that importing this module, and `--help`, take no time.
# Any other public name is a verb, in the file of its name.
_HOMES = {
    "ArtifactReport": "reports.report",
    "Report": "reports.report",
    "Signer": "destinations.signing",
    "Verifier": "destinations.signing",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("modelkiln")
    if name in __all__:
        return getattr(import_module(f"modelkiln.{_HOMES.get(name, f'commands.{name}')}"), name)
    raise AttributeError(f"module 'modelkiln' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
