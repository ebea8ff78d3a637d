"""What every command returns, and prints with `--json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from modelkiln_serve.common.errors import GateError, KilnError
from modelkiln_serve.model.manifest import GateResult, Manifest, Quantization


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
    published: list[str] = []
    """The destinations that hold it and were read back."""
    commands: dict[str, str] = {}
    """For each server that can run it, the command line that does."""
    kept: Path | None = None
    """After a failed export, the folder with its report and log."""
    error: str | None = None
    """Why it was not made, unless a gate that failed on this machine says so."""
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
            path=path and path.absolute(),
            bytes=manifest.total_bytes,
            tensors=len(manifest.tensors),
            verified=manifest.verified,
        )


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
            if gate.status == "failed" and not artifact.error
        ]

    def checked(self) -> Self:
        """This report, unless a gate in it failed."""
        if failures := self.gate_failures():
            raise self.failed_with(combined(failures))
        return self
