"""What every command returns, and prints with `--json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from modelkiln.common.case_result import CaseResult
from modelkiln.common.wording import truncated_list
from modelkiln.repository.figures import in_words, provenance
from modelkiln.repository.replacing import Deleted, Replaced
from modelkiln_serve.common.errors import GateError, KilnError
from modelkiln_serve.model.layout import root_of, served_name_at
from modelkiln_serve.model.manifest import GateResult, Manifest, Quantization, SourceRecord

_SHOWN_CASES = 10


class Comparison(BaseModel):
    """Each list has an item for each artifact."""

    columns: list[str]
    figures: dict[str, list[Any]]
    differing: list[dict[str, Any]]
    """A `prompt` and its `replies`."""


class ArtifactReport(BaseModel):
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
    """Of the model's own files; the bundled server tells the same."""
    source: SourceRecord | None = None
    created: datetime | None = None
    version: int | None = None
    """Where versions are listed: 0 for the current one, 1 for the one before it, and so on."""
    waiting: bool = False
    """It lies aside, behind a proven version, until `smoke` proves it."""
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
    """It is a rung of a ladder that failed a gate, which does not fail the command."""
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
        """Named after its place, as `remove` takes it."""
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
        """Its `cases` gate then shows the failures, which the manifest's must not."""
        failures = truncated_list([c.in_words() for c in cases if c.fault], _SHOWN_CASES, "\n")
        gates = [gate.model_copy(deep=True) for gate in self.gates]
        for gate in (gate for gate in gates if gate.gate == "cases" and failures):
            if gate.status == "failed":
                gate.message += f"\n{failures}"
            else:
                gate.warnings.append(failures)
        return self.model_copy(update={"gates": gates, "cases": cases})

    def in_words(self) -> list[str]:
        made = [provenance(self.source, self.created)] if self.source and self.created else []
        gone = [*(old.in_words() for old in self.replaced), *(d.in_words() for d in self.deleted)]
        return [*made, *in_words(self.gates, self.quantization), *gone]


class RecipeOutcome(BaseModel):
    source: str
    ok: bool
    error: str | None
    artifacts: list[str]
    """Their served names."""


def combined(errors: list[KilnError]) -> KilnError:
    """One error with every message, and the highest exit code among them."""
    if len(errors) == 1:
        return errors[0]
    return type(max(errors, key=lambda error: error.exit_code))("\n".join(map(str, errors)))


class Report(BaseModel):
    ok: bool = True
    error: str | None = None
    artifacts: list[ArtifactReport] = []
    recipes: list[RecipeOutcome] = []
    """For an export of several sources or of a folder of recipes: how each one went."""
    cache: dict[str, Any] | None = None
    """For `cache`: what it holds."""
    comparison: Comparison | None = None
    """For `compare`, and an export of several targets."""
    table: list[list[str]] = Field(default=[], exclude=True)
    """For the summary only. Its first row has the headings."""
    brief: bool = Field(default=False, exclude=True)
    """The table stands in for each artifact's own summary."""
    lines: list[str] = Field(default=[], exclude=True)
    """For the summary only: the same facts in words."""

    def failed_with(self, error: KilnError) -> KilnError:
        """Marks this report as failed and hands it to `error`, for the caller to raise."""
        self.ok, self.error = False, str(error)
        error.report = self
        return error

    @contextmanager
    def kept_on_failure(self) -> Iterator[None]:
        """An error in the block carries what this report holds by then."""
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
        """This report, unless a gate in it failed."""
        if failures := self.gate_failures():
            raise self.failed_with(combined(failures))
        return self
