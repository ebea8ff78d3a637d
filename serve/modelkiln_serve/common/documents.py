"""Reads small text and JSON files as people save them: with a BOM, CRLF or UTF-16."""

import io
import json
from pathlib import Path
from typing import Any

from modelkiln_serve.common.errors import InputError
from modelkiln_serve.common.sizes import format_size

MAX_DOCUMENT_BYTES = 16 * 2**20


def read_text(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """Reads a text file of at most `limit` bytes, or raises InputError."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise InputError(f"{path} is over the limit of {format_size(limit)}")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from error


def read_json_value(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> dict[str, Any]:
    if not isinstance(document := read_json_value(path, limit), dict):
        raise InputError(f"{path} must hold a JSON object")
    return document


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
