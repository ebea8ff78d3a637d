"""What a calibrated job is given, and the user's text. The parent process may import this."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.recipe.keys import DEFAULT_TOKENS
from modelkiln.recipe.model import Target
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError

SEARCH_TEXTS = Path(__file__).with_name("texts")
"""What the search for a KL budget scores."""
BUILT_IN_TEXT = Path(__file__).with_name("calibration.jsonl")
"""It is model-written, and no gate scores it."""
BUILT_IN_TOKENS = (8192, 4096, 2048)
"""All of it, and the parts that do for a model on which that would take too long."""
_MAX_TEXT_BYTES = 64 * 2**20

Windows = list[list[int]]
Document = str | list[dict[str, Any]]
"""Plain text, or the messages of a chat."""


@dataclass(frozen=True)
class Calibration:
    """A source model, and the text to run through it."""

    folder: Path
    fingerprint: str
    trust_remote_code: bool = False
    text: Path | None = None
    """None: the built-in text. The model writes the tokens that are asked for beyond it."""
    tokens: int = DEFAULT_TOKENS
    seed: int = 0


@dataclass(frozen=True)
class Rewrite:
    """A full-precision file, and what to make of it."""

    unquantized: Path
    output: Path
    target: Target
    importance: Path | None = None
    """For the tensors that are left to the stock quantizer."""
    beside_bytes: int = 0
    """Of the artifact's other weight files, such as a vision tower's, which `max_size` counts."""
    keeps_mxfp4: bool = False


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
    """A .jsonl file has one document a line; any other file is one plain text."""
    text = read_text(path, _MAX_TEXT_BYTES)
    if not text.strip():
        raise InputError(f"the calibration text {path} is empty")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [text]
    lines = enumerate(text.split("\n"), 1)
    return [_document(line, f"{path}:{number}") for number, line in lines if line.strip()]
