"""Defines what the gates are given: an artifact of ours, or a model that another tool made."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.cases.model import CaseSet
from modelkiln.common.findings import Findings
from modelkiln.common.progress import Advance
from modelkiln.formats import BACKENDS, INSPECTORS, RUNTIMES
from modelkiln.formats.inspecting import Inspector, RuntimeInfo
from modelkiln.gates.probes.servers import SharedServer
from modelkiln.recipe.keys import GateOptions
from modelkiln.repository.artifact import Artifact
from modelkiln.source.reference import Reference, TextCase
from modelkiln.stages.run import Run
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.names import name_from
from modelkiln_serve.model.settings import Format, ServeOptions

# The most KL for a label of at least so many bits. docs/gates-accuracy.md has the measurements.
_KL_LIMITS = ((16, 0.02), (8, 0.05), (6, 0.1), (5, 0.2), (4, 0.5), (3, 1.0), (0, 2.0))


@dataclass(frozen=True)
class SourceOutputs:
    """The source's outputs, which the gates compare the model with."""

    reference: Reference
    scores: Path | None = None
    notices: Sequence[str] = ()
    changes: Sequence[str] = ()
    """What was changed in the checkpoint to normalise it."""
    own_texts: Sequence[TextCase] = ()
    """The source's ids for the user's `gates.text` and cases. No artifact holds them."""


@dataclass(frozen=True)
class GateContext:
    """One model under test, with its settings and whatever is known of its source."""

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
    cases: CaseSet | None = None
    build_notices: Sequence[str] = ()
    conversion: Findings | None = None
    """The findings of the `conversion` gate, which an export runs before it quantizes."""
    measured: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The figures of `measure_kl` for these same files by device, if the build measured them."""
    asked: Collection[str] = ()
    """The `gates` keys that this command sets, which override those in the manifest."""
    server: SharedServer = field(default_factory=SharedServer, compare=False)
    advance: Advance | None = None

    @property
    def reference(self) -> Reference | None:
        return self.source.reference if self.source else None

    @property
    def inspector(self) -> Inspector:
        return INSPECTORS[self.format]

    @property
    def runtime(self) -> RuntimeInfo:
        return RUNTIMES[self.format]

    @property
    def manifest(self) -> Manifest | None:
        return self.artifact.manifest if self.artifact else None

    @property
    def names(self) -> list[str]:
        if self.manifest:
            return [self.manifest.served_name, self.manifest.name]
        return self.entry.names if self.entry else [name_from(self.path.name.removesuffix(".gguf"))]

    @property
    def can_judge_quality(self) -> bool:
        """Tells whether the source's scores, or an earlier `quality` run's figures, are at hand."""
        earlier = self.manifest.gate("quality") if self.manifest else None
        return bool((self.source and self.source.scores) or (earlier and earlier.figures))

    @property
    def max_kl(self) -> float:
        """Returns the recipe's KL limit, or else the default for the model's bits."""
        return self.options.max_kl or next(kl for least, kl in _KL_LIMITS if self.bits >= least)

    @property
    def bits(self) -> float:
        """Returns the nominal bits per weight that select the default limits."""
        # A mix is held to the limits of 4 bits, or of fewer if that is all it has.
        mixed = min(4, self.manifest.bits_per_weight) if self.manifest else 4
        nominal = BACKENDS[self.format].quants
        return min((nominal.get(quant, mixed) for quant in self.quants), default=4)

    @property
    def quants(self) -> list[str]:
        """Returns the quants that the model is labelled with: one, unless a label is wrong."""
        return [self.manifest.quant] if self.manifest else self.inspector.stated_quants(self.path)
