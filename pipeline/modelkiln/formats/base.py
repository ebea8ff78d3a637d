"""Defines what the flow needs of a format, to make its files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from modelkiln.quantize.inputs import WeightFiles, Windows
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.stages.run import Run
from modelkiln_serve.model.files import engine_path
from modelkiln_serve.model.manifest import ContextLimit
from modelkiln_serve.model.settings import Format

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
        self, inputs: object, entrypoint: str, fill: Callable[[Path], None]
    ) -> Converted:
        """Returns the cached conversion for these inputs, which `fill` makes if there is none."""
        known = self.target.format, self.source.identity, inputs
        stage = self.run.stage("conversions", known, fill)
        reused = ["conversion"] if stage.hit else []
        return Converted(stage.folder, engine_path(stage.folder, entrypoint), reused)


class Backend(ABC):
    """Makes one format's files. `path` is always the GGUF file, or the IR folder."""

    name: Format
    quants: Mapping[str, float]
    """Each quant's label, with its nominal bits per weight."""
    eight_bit_quant: str
    """Its label for 8 bits, as an encoder and a large source's stand-in may have."""
    writer: Callable[[WeightFiles], Any]
    """Makes the format's `Writer`, in a job."""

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
        """Identifies the builds of the tools that `convert` and `quantize` use, for cache keys."""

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

    def solver_note(self, files: WeightFiles, /) -> str:
        """Says what a user should know of a file that was solved at `best`, such as its speed."""
        return ""

    @abstractmethod
    def tools(self, build: Build) -> dict[str, str]:
        """Returns the versions of what made the files."""
