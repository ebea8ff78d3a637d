"""The rows of a cases file in JSON Lines or YAML, each with its line."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from modelkiln.recipe.document import Document
from modelkiln.recipe.errors import KeyPath
from modelkiln_serve.common.errors import InputError

Rows = Iterator[tuple[int, Any]]

JSON_KEYS = frozenset({"tools", "json_schema", "arguments", "chat_template_kwargs"})
"""What stands under these is JSON, with its own keys and types. Anything else is text."""
MAX_YAML_CHARACTERS = 2**20
# Joining files leaves a byte order mark before each.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?:#|//).*)*+")


def clean_key(key: str) -> str:
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice; give its values as one list")
    return mapping


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"JSON has no {word}")


JSON = json.JSONDecoder(object_pairs_hook=_mapping, parse_constant=_not_a_number)


def json_rows(text: str, origin: str) -> Rows:
    """One value after another, on one line or several, with or without brackets around all."""
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        text = text.replace("[", " ", 1).rstrip()[:-1]
    line, counted, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise InputError(f"{origin}:{line}: not valid JSON: {problem}") from error
        yield line, value


class _CasesDocument(Document):
    max_depth, max_values, holds = 48, 100_000, "one list of cases"

    def key(self, text: str, path: KeyPath) -> str:
        return clean_key(text) if JSON_KEYS.isdisjoint(path) else text

    def plain(self, text: str, path: KeyPath) -> Any:
        if not JSON_KEYS.isdisjoint(path):
            with suppress(ValueError):
                return JSON.decode(text.lower() if text.lower() in ("true", "false") else text)
        return text


def yaml_rows(text: str, origin: str) -> Rows:
    if len(text) > MAX_YAML_CHARACTERS:
        raise InputError(f"{origin} is over YAML's limit of 1 MiB; save it as JSON Lines")
    document = _CasesDocument(text, origin)
    is_wrapped = isinstance(document.data, dict) and list(document.data) == ["cases"]
    rows = (document.data["cases"] if is_wrapped else document.data) or []
    if not isinstance(rows, list):
        raise InputError(f"{origin}:1: cases are a list, each starting with `- prompt:`")
    for index, row in enumerate(rows):
        if row is not None:
            yield document.lines[("cases", index) if is_wrapped else (index,)], row
