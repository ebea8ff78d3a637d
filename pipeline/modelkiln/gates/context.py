"""Defines what a gate is given: the model under test, the command's options, and the source."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.cases.model import CaseSet
from modelkiln.common.findings import Findings
from modelkiln.common.progress import Advance
from modelkiln.gates.probes.client import Server
from modelkiln.gates.probes.servers import SharedServer
from modelkiln.gates.subject import Subject
from modelkiln.recipe.keys import GateOptions
from modelkiln.source.reference import Reference, TextCase
from modelkiln.stages.run import Run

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
    """Everything that a gate's `check` may use."""

    run: Run
    subject: Subject
    options: GateOptions
    given_keys: Collection[str] = ()
    """The `gates` keys that this command sets, which override those in the manifest."""
    client_name: str | None = None
    """The name that the user says clients will ask for."""
    source: SourceOutputs | None = None
    cases: CaseSet | None = None
    build_notices: Sequence[str] = ()
    conversion: Findings | None = None
    """The findings of the `conversion` gate, which an export runs before it quantizes."""
    measured: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The figures of `measure_kl` for these same files by device, if the build measured them."""
    server: SharedServer = field(default_factory=SharedServer, compare=False)
    advance: Advance = lambda *_: None

    @property
    def reference(self) -> Reference | None:
        return self.source.reference if self.source else None

    @property
    def can_judge_quality(self) -> bool:
        """Whether the source's scores, or an earlier `quality` run's figures, are at hand."""
        earlier = self.subject.results.get("quality")
        return bool((self.source and self.source.scores) or (earlier and earlier.figures))

    @property
    def max_kl(self) -> float:
        """The recipe's KL limit, or else the default for the model's bits."""
        defaults = (kl for least, kl in _KL_LIMITS if self.subject.bits >= least)
        return self.options.max_kl or next(defaults)

    def start_server(self, *settings: str) -> Server:
        """Starts the bundled server with these `serve` settings, unless it runs so already."""
        flags = [*(f"--set={setting}" for setting in settings), *self.subject.server_flags]
        path = self.subject.served_path
        return self.server.get(path, flags, self.run.folder, self.options.timeout)
