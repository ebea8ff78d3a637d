"""Defines the inputs of calibration jobs, and reads the user's text. It loads no torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.recipe.keys import WINDOW
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo
from modelkiln.source.spec import SourceSpec
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError

SEARCH_TEXTS = Path(__file__).with_name("texts")
"""The texts that the search for a KL budget scores."""
BUILT_IN_TEXT = Path(__file__).with_name("calibration.jsonl")
"""The default calibration text. It is model-written, and no gate scores it."""
BUILT_IN_TOKENS = 16384
"""About the length of that text. The model writes any tokens beyond these."""
BATCH = 4
"""The windows in one batch: few enough to stay in the processor's cache."""
LAID_OUT = "laid-out"
"""A marker file in a solver's work folder: the output has the stock layout and values."""
_FEWEST_WEIGHED = 16
_MAX_TEXT_BYTES = 64 * 2**20

Windows = list[list[int]]
Document = str | list[dict[str, Any]]
"""Plain text, or the messages of a chat."""
Layer = int | None
"""A layer's index. None stands for what lies outside the layers: the embedding and the head."""


class UnsolvableError(InputError):
    """The solver cannot take this model on any machine."""


@dataclass(frozen=True)
class Calibration:
    """A source, the text to run through it, and the folder for what the gradients tell."""

    source: SourceSpec
    windows: Windows
    seed: int
    folder: Path


@dataclass(frozen=True)
class WeightFiles:
    """A full-precision file, and the quantized file to make from it."""

    unquantized: Path
    output: Path
    target: Target
    beside_bytes: int = 0
    """The size of other weight files, such as a vision tower's, which `max_size` counts too."""
    keeps_mxfp4: bool = False
    importance: Path | None = None
    """An importance matrix, for llama.cpp's quantizer."""
    windows: Windows | None = None
    """Calibration text, for NNCF."""
    fits_memory: bool = False
    """Whether the output is known to fit in memory, so that it need not be spilled to disk."""


@dataclass(frozen=True)
class SolverOutput:
    """A file for the solver to fill."""

    files: WeightFiles
    new_writer: Callable[[WeightFiles], Any]
    """Makes the format's `Writer`."""
    work: Path
    """The folder of its marker files, which let an interrupted job resume."""


def window_length(info: ModelInfo) -> int:
    return min(WINDOW, info.shape.max_context)


def weighed_windows(count: int) -> int:
    """Returns how many of these windows the gradients are taken on: a quarter, in whole batches."""
    return min(count, max(_FEWEST_WEIGHED, count // 4 // BATCH * BATCH))


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or "tool_calls" in message)
    )


def _document(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: this line is not valid JSON: {error}") from error
    if isinstance(record, dict):
        record = record.get("messages", record.get("text"))
    if isinstance(record, str):
        return record
    if isinstance(record, list) and record and all(map(_is_message, record)):
        return record
    raise InputError(
        f'{where}: each line must be {{"text": "..."}} or '
        '{"messages": [{"role": "...", "content": "..."}]}'
    )


def read_documents(path: Path) -> list[Document]:
    """Reads calibration documents: one a line from JSON Lines, or else the file as one text."""
    text = read_text(path, _MAX_TEXT_BYTES)
    if not text.strip():
        raise InputError(f"the calibration text {path} is empty")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [text]
    lines = enumerate(text.split("\n"), 1)
    return [_document(line, f"{path}:{number}") for number, line in lines if line.strip()]
