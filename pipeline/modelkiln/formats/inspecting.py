"""Defines what the gates need of a format: to read its files, and to ask its runtime."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelkiln.common.findings import Findings
from modelkiln.source.reference import ModelInfo, Reference
from modelkiln_serve.model.manifest import TensorEntry
from modelkiln_serve.model.spec import ModelSpec


@dataclass(frozen=True)
class Inspector:
    """Reads a GGUF file or an IR folder, whichever tool made it. Damage is a GateError."""

    inventory: Callable[[Path], list[TensorEntry]]
    stated_quants: Callable[[Path], list[str]]
    """Returns the precisions that the file's own metadata and name claim."""
    samples: Callable[[Path, ModelInfo], dict[str, list[float]]]
    """Reads each matrix's first values, up to scale and offset, by the source's names."""
    check_layout: Callable[[Path, Findings], None]
    check_structure: Callable[[Path, Findings], None]
    """Checks that the tensors agree with the artifact's own description of the model."""
    check_precision: Callable[[str, float | None, list[TensorEntry], float, Findings], None]
    """Checks a claimed quant and its `ratio` against the tensors and their bits per weight."""
    check_against_source: Callable[[Path, Reference, Findings], None]
    """Compares the tensors by name and shape, and the RoPE settings, with the source's."""
    check_vocabulary: Callable[[Path, Findings], None] = lambda path, findings: None
    """Reports the faults of the tokenizer that the file itself shows."""
    oldest_release: Callable[[Path], str | None] = lambda path: None
    """Returns the oldest release of the runtime that loads the files, where they can tell."""


@dataclass
class RuntimeView:
    """What the real runtime made of an artifact's tensors."""

    error: str | None = None
    unconsumed: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RuntimeInfo:
    """Describes the library that runs a format, and lists the jobs that load it."""

    packages: tuple[str, ...]
    """The runtime's packages, whose builds are part of the key of a gate's result."""
    inspect: Callable[[Path], RuntimeView]
    describe: Callable[[], dict[str, Any]]
    """Returns its `devices`, `build` and features."""
    ovms_encoder: Callable[[ModelSpec], Any] | None = None
    """Opens an encoder as OpenVINO Model Server runs it, if that serves the format."""
    logits_device: Callable[[str], str] = lambda device: device
    """Returns where `quality` can be scored for this device."""
    runs_from_disk: bool = False
    """Whether it can compute with unquantized weights that do not fit in memory."""
