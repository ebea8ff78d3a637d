"""Defines the report that every command returns, and prints with `--json`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from modelkiln.common.case_result import CaseResult
from modelkiln.common.wording import truncated_list
from modelkiln.repository.figures import in_words, provenance
from modelkiln.repository.replacing import Deleted, Replaced
from modelkiln.repository.variants import Variant
from modelkiln_serve.common.errors import GateError, KilnError
from modelkiln_serve.model.layout import root_of, served_name_at
from modelkiln_serve.model.manifest import GateResult, Manifest, Quantization, SourceRecord

_SHOWN_CASES = 10


class Comparison(BaseModel):
    """Holds artifacts' figures side by side. Each list has an item for each artifact."""

    columns: list[str]
    figures: dict[str, list[Any]]
    differing: list[dict[str, Any]]
    """Each `prompt` that got different `replies`."""


class Recommendation(BaseModel):
    """Says why `recommend` chose the report's first artifact, and how to serve it in the budget."""

    reason: str
    budget_bytes: int
    memory_bytes: int
    """The device's memory to serve `parallel` requests of `context` tokens each."""
    context: int
    parallel: int
    passed_over: dict[str, str]
    """For each other variant, by its served name, why it was not chosen."""


class ArtifactReport(BaseModel):
    """Describes one artifact, or one target that did not become an artifact."""

    name: str
    variant: str
    served_name: str
    path: Path | None
    """The artifact's folder; none when it did not enter the repository."""
    bytes: int = 0
    tensors: int = 0
    gates: list[GateResult] = []
    format: str | None = None
    quant: str | None = None
    device: str | None = None
    bits_per_weight: float | None = None
    quantization: Quantization | None = None
    """Which quantizer made it, and why."""
    verified: bool = False
    digest: str | None = None
    """The digest of the model's own files, as the bundled server reports it too."""
    source: SourceRecord | None = None
    created: datetime | None = None
    version: int | None = None
    """Where versions are listed: 0 for the current one, 1 for the one before it, and so on."""
    waiting: bool = False
    """Whether it waits behind a proven version until `smoke` proves it."""
    keep: int | None = None
    """From `keep`: how many earlier versions the repository keeps."""
    replaced: list[Replaced] = []
    deleted: list[Deleted] = []
    cases: list[CaseResult] = []
    published: list[str] = []
    """The destinations that hold it and were read back."""
    commands: dict[str, str] = {}
    """For each server that can run it, the command line that does."""
    names: dict[str, list[str]] = {}
    """For each of those servers, the names that it answers to there."""
    left_out: dict[str, str] = {}
    """For each server that would answer wrongly, why."""
    kept: Path | None = None
    """After a failed export, the folder with its report and log."""
    error: str | None = None
    """Why it was not made, unless a gate that failed on this machine says so."""
    dropped: bool = False
    """Whether it is a ladder's rung that failed a gate, which does not fail the command."""
    reused: list[str] = []
    """The stages and gates of an export whose results came from the cache."""
    plan: dict[str, Any] | None = None
    lines: list[str] = Field(default=[], exclude=True)
    """For the summary only: the same facts in words."""

    @classmethod
    def of(cls, manifest: Manifest, path: Path | None) -> Self:
        shared = {"name", "variant", "gates", "format", "quant", "device", "bits_per_weight"}
        return cls(
            **{key: getattr(manifest, key) for key in shared},
            served_name=manifest.served_name,
            quantization=manifest.quantization,
            left_out=manifest.left_out,
            digest=manifest.digest,
            source=manifest.source,
            created=manifest.created,
            path=path and path.absolute(),
            bytes=manifest.total_bytes,
            tensors=len(manifest.tensors),
            verified=manifest.verified,
        )

    @classmethod
    def of_damaged(cls, folder: Path, gate: str, error: KilnError) -> Self:
        """Describes a damaged artifact, which is named after its folder, as `remove` takes it."""
        root = root_of(folder := folder.absolute())
        served = (
            served_name_at(folder.relative_to(root).as_posix()) if root else folder.resolve().name
        )
        name, _, variant = served.partition(":")
        gates = [GateResult(gate=gate, status="failed", message=str(error))]
        return cls(name=name, variant=variant, served_name=served, path=folder, gates=gates)

    def figures(self, gate: str) -> dict[str, Any]:
        return next((result.figures for result in self.gates if result.gate == gate), {})

    def with_cases(self, cases: list[CaseResult]) -> Self:
        """Returns a copy whose `cases` gate quotes the failures, which a manifest must not."""
        failures = truncated_list([c.in_words() for c in cases if c.fault], _SHOWN_CASES, "\n")
        gates = [gate.model_copy(deep=True) for gate in self.gates]
        for gate in (gate for gate in gates if gate.gate == "cases" and failures):
            if gate.status == "failed":
                gate.message += f"\n{failures}"
            else:
                gate.warnings.append(failures)
        return self.model_copy(update={"gates": gates, "cases": cases})

    def row(self, label: str) -> Variant:
        """Makes its row of the table of variants."""
        row = Variant.of_gates(
            label,
            self.gates,
            bytes=self.bytes,
            bits_per_weight=self.bits_per_weight,
            source_identity=self.source and self.source.identity,
        )
        if self.plan and "total_bytes" in self.plan:
            row.result = "estimate"
            row.take_figures("fit", self.plan)
        if self.cases:  # `compare --cases` asks others than the gate recorded.
            row.cases_passed, row.cases = sum(not c.fault for c in self.cases), len(self.cases)
        if self.dropped:
            row.result = f"left out: {row.result}"
        if self.error and not row.fault:
            row.result, row.fault = "not made", self.error
        return row

    def in_words(self) -> list[str]:
        made = [provenance(self.source, self.created)] if self.source and self.created else []
        gone = [*(old.in_words() for old in self.replaced), *(d.in_words() for d in self.deleted)]
        return [*made, *in_words(self.gates, self.quantization), *gone]


def short_names(artifacts: Sequence[ArtifactReport]) -> list[str]:
    """Names each artifact by its variant if all are of one model, and else by its served name."""
    is_one_model = len({artifact.name for artifact in artifacts}) == 1
    return [(is_one_model and a.variant) or a.served_name for a in artifacts]


def rows_of(artifacts: Sequence[ArtifactReport]) -> list[Variant]:
    return list(map(ArtifactReport.row, artifacts, short_names(artifacts)))


class RecipeOutcome(BaseModel):
    """Says how one recipe of many went."""

    source: str
    ok: bool
    error: str | None
    artifacts: list[str]
    """The served names of its artifacts."""


def combined(errors: list[KilnError]) -> KilnError:
    """Makes one error with every message, and the highest exit code among them."""
    if len(errors) == 1:
        return errors[0]
    return type(max(errors, key=lambda error: error.exit_code))("\n".join(map(str, errors)))


class Report(BaseModel):
    """Holds the outcome of a command. Its `exclude` fields are left out of `--json`."""

    ok: bool = True
    error: str | None = None
    artifacts: list[ArtifactReport] = []
    recipes: list[RecipeOutcome] = []
    """For an export of several sources or of a folder of recipes: how each one went."""
    cache: dict[str, Any] | None = None
    """For `cache`: what it holds."""
    comparison: Comparison | None = None
    """The figures side by side, for `compare` and for an export of several targets."""
    variants: list[Variant] = []
    """The table of variants, for `compare`, `plan`, `recommend` and exports of several targets."""
    recommendation: Recommendation | None = None
    table: list[list[str]] = Field(default=[], exclude=True)
    """A table for the printed summary. Its first row has the headings."""
    brief: bool = Field(default=False, exclude=True)
    """Whether to print only the tables, and not each artifact's own summary."""
    lines: list[str] = Field(default=[], exclude=True)
    """For the summary only: the same facts in words."""

    def failed_with(self, error: KilnError) -> KilnError:
        """Marks this report as failed and hands it to `error`, for the caller to raise."""
        self.ok, self.error = False, str(error)
        error.report = self
        return error

    @contextmanager
    def kept_on_failure(self) -> Iterator[None]:
        """Attaches this report, as it is by then, to an error that the block raises."""
        try:
            yield
        except KilnError as error:
            if self.artifacts and not error.report:
                self.failed_with(error)
            raise

    def gate_failures(self) -> list[KilnError]:
        return [
            GateError(
                f"{artifact.served_name} failed the {gate.gate} gate: {gate.message}"
                + (f"\nIts report and log are in {artifact.kept}" if artifact.kept else "")
            )
            for artifact in self.artifacts
            for gate in artifact.gates
            if gate.status == "failed" and not (artifact.error or artifact.dropped)
        ]

    def checked(self) -> Self:
        """Returns this report, or raises if a gate in it failed."""
        if failures := self.gate_failures():
            raise self.failed_with(combined(failures))
        return self
