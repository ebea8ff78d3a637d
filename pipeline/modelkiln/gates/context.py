"""What the gates look at: an artifact of ours, or a model that another tool made."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelkiln.formats import BACKENDS
from modelkiln.formats.base import Backend
from modelkiln.recipe.keys import GateOptions
from modelkiln.repository.artifact import Artifact
from modelkiln.source.reference import Reference
from modelkiln.stages.run import Run
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.names import name_from
from modelkiln_serve.model.settings import Format, ServeOptions


@dataclass(frozen=True)
class SourceOutputs:
    """What the source gave, for the gates to compare with."""

    reference: Reference
    scores: Path | None = None
    notices: Sequence[str] = ()


@dataclass(frozen=True)
class GateContext:
    run: Run
    format: Format
    path: Path
    """What the engine opens: the GGUF file, or the IR folder."""
    device: str
    options: GateOptions
    serve: ServeOptions
    artifact: Artifact | None = None
    sealed: bool = True
    """False while an export is still making the artifact."""
    root: Path | None = None
    """The repository whose configs should list it."""
    entry: ConfigEntry | None = None
    """For another tool's model, what its config says."""
    client_name: str | None = None
    """The name that the user says clients will ask for."""
    source: SourceOutputs | None = None
    build_notices: Sequence[str] = ()

    @property
    def reference(self) -> Reference | None:
        return self.source.reference if self.source else None

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.format]

    @property
    def manifest(self) -> Manifest | None:
        return self.artifact.manifest if self.artifact else None

    @property
    def names(self) -> list[str]:
        if self.manifest:
            return [self.manifest.served_name, self.manifest.name]
        return self.entry.names if self.entry else [name_from(self.path.name.removesuffix(".gguf"))]

    @property
    def quants(self) -> list[str]:
        """Every precision that it is labelled with; there is one, unless a label is wrong."""
        return [self.manifest.quant] if self.manifest else self.backend.stated_quants(self.path)
