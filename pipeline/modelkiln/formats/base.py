"""Defines the contract between the flow and a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from modelkiln.common.findings import Findings
from modelkiln.quantize.inputs import WeightFiles, Windows
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.reference import ModelInfo, Reference
from modelkiln.source.resolve import Source
from modelkiln.stages.cache import code_of
from modelkiln.stages.run import Run
from modelkiln_serve.model.files import engine_path
from modelkiln_serve.model.manifest import ContextLimit, TensorEntry
from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.spec import ModelSpec

StockMethod = Literal["stock", "imatrix", "nncf"]
"""The stock quantizer by itself, with an importance matrix, or with NNCF's calibrated methods."""


class Converted(NamedTuple):
    folder: Path
    model_path: Path
    """What an engine opens."""
    reused: list[str]
    """The stages that came from the cache."""


@dataclass(frozen=True)
class Build:
    """Holds what making one target's files needs."""

    source: Checkpoint
    target: Target
    name: str
    folder: Path
    """The folder of the artifact's files, which exists."""
    scratch: Path
    """For the conversion's intermediate files, on the same disk."""
    run: Run

    def conversion(
        self, inputs: object, entrypoint: str, fill: Callable[[Path], list[str] | None]
    ) -> Converted:
        """Makes a conversion once for all its variants. `fill` may name stages that it reused."""
        known = self.target.format, self.source.identity, inputs, code_of(fill.__module__)
        stage = self.run.stage("conversions", known, fill)
        reused = ["conversion"] if stage.hit else stage.result or []
        return Converted(stage.folder, engine_path(stage.folder, entrypoint), reused)


@dataclass
class RuntimeView:
    """What the real runtime made of an artifact's tensors."""

    error: str | None = None
    unconsumed: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)


class RuntimeJobs(NamedTuple):
    """The jobs that load the format's runtime."""

    inspect: Callable[[Path], RuntimeView]
    describe: Callable[[], dict[str, Any]]
    """Its `devices`, `build` and features."""
    ovms_encoder: Callable[[ModelSpec], Any] | None = None
    """An encoder as OpenVINO Model Server runs it, if that serves the format."""


class Backend(ABC):
    """Makes and reads one format's files. `path` is always the GGUF file, or the IR folder."""

    name: Format
    quants: Mapping[str, float]
    """Each quant's label, with its nominal bits per weight."""
    runtime_packages: tuple[str, ...]
    """What a gate's result depends on."""
    eight_bit_quant: str
    """Its label for 8 bits, as an encoder and a large source's stand-in may have."""
    writer: Callable[[WeightFiles], Any]
    """Makes the format's `Writer`, in a job."""
    runtime_jobs: RuntimeJobs
    runs_from_disk = False
    """Whether the runtime can compute with unquantized weights that do not fit in memory."""

    def logits_device(self, device: str) -> str:
        """Returns where `quality` can be scored for this device."""
        return device

    def keeps_mxfp4(self, target: Target, info: ModelInfo) -> bool:
        """Tells whether experts stay in MXFP4, which holds such a source's exactly."""
        return (
            info.mxfp4_experts and 4 <= self.quants.get(target.quant, 4) < 16 and not target.on_npu
        )

    # Before any weight is downloaded.

    @abstractmethod
    def resolve_defaults(self, target: Target, info: ModelInfo) -> Target:
        """Returns the target with its unset keys chosen for this model. Raises InputError."""

    @abstractmethod
    def unsupported_reason(self, source: Source, info: ModelInfo, run: Run) -> str | None:
        """Says why the converter cannot take this architecture, with versions."""

    def transformers_version(self, source: Source, info: ModelInfo, run: Run) -> str:
        """Returns the version of transformers that converts this model."""
        return source.normalised.transformers

    @abstractmethod
    def best_stock_method(self, target: Target, info: ModelInfo) -> StockMethod:
        """Returns the most accurate way to run the stock quantizer for this target."""

    @abstractmethod
    def estimate_bytes(self, target: Target, info: ModelInfo) -> int:
        """Estimates the size of the weight files."""

    def scratch_bytes(self, target: Target, info: ModelInfo) -> int:
        """Estimates the disk that converting or quantizing takes beside its result."""
        return 0

    def prefetch(self, run: Run) -> None:  # noqa: B027
        """Gets whatever converting would download, besides transformers."""

    # Making the artifact.

    @abstractmethod
    def converter_identity(self) -> object:
        """Changes with any tool that `convert` or `quantize` uses."""

    @abstractmethod
    def convert(self, build: Build) -> Converted:
        """Returns the source in this format, unquantized."""

    @abstractmethod
    def prepare(self, build: Build, converted: Path) -> WeightFiles:
        """Writes all of the model's files into `build.folder` but its main weights."""

    @abstractmethod
    def calibrate_stock(self, build: Build, files: WeightFiles, windows: Windows) -> WeightFiles:
        """Gives the stock quantizer what its calibrated method needs."""

    @abstractmethod
    def quantize(self, build: Build, files: WeightFiles) -> None:
        """Writes the main weights with the stock quantizer."""

    def finish(self, build: Build, files: WeightFiles) -> str:
        """Completes the files, and returns the name of the one that an engine opens first."""
        return files.output.name

    def context_limit(self, info: ModelInfo, path: Path, run: Run) -> ContextLimit | None:
        """Returns the length beyond which the runtime departs from the source, if there is one."""
        return None

    def speed_note(self, path: Path, /) -> str:
        """Says what its mix of types costs in speed, where that is known."""
        return ""

    def oldest_release(self, path: Path, /) -> str | None:
        """Returns the oldest release of the runtime that loads the files, where they can tell."""
        return None

    @abstractmethod
    def tools(self, build: Build) -> dict[str, str]:
        """Returns the versions of what made the files."""

    # Looking at an artifact, whichever tool made it. Damage is a GateError.

    @abstractmethod
    def check_layout(self, path: Path, findings: Findings, /) -> None: ...

    def check_vocabulary(self, path: Path, findings: Findings, /) -> None:  # noqa: B027
        """Reports the faults of the tokenizer that the file itself shows."""

    @abstractmethod
    def inventory(self, path: Path) -> list[TensorEntry]: ...

    @abstractmethod
    def check_structure(self, path: Path, findings: Findings) -> None:
        """Checks that the tensors agree with the artifact's own description of the model."""

    @abstractmethod
    def stated_quants(self, path: Path, /) -> list[str]:
        """Returns the precisions that the file's own metadata and name claim."""

    @abstractmethod
    def check_precision(
        self,
        quant: str,
        ratio: float | None,
        tensors: list[TensorEntry],
        bits: float,
        findings: Findings,
    ) -> None: ...

    @abstractmethod
    def check_against_source(self, path: Path, reference: Reference, findings: Findings, /) -> None:
        """Compares the tensors by name and shape, and the RoPE settings, with the source's."""

    @abstractmethod
    def samples(self, path: Path, info: ModelInfo, /) -> dict[str, list[float]]:
        """Reads each matrix's first values, up to scale and offset, by the source's names."""
