"""Parses protobuf's text format without a schema, as far as a `graph.pbtxt` needs it."""

import re
from collections.abc import Iterator

Fields = list[tuple[str, "str | Fields"]]

_TOKEN = re.compile(
    r"""\s+|\#[^\n]*|(?P<token>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
    r"""|\[[\w./\s]+\](?=\s*:?\s*[{<])|[\w.+-]+|[{}<>\[\]:,;])"""
)
_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 32


def _tokens(text: str) -> Iterator[str]:
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if not match:
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"unexpected {text[position]!r} on line {line}")
        position = match.end()
        if match["token"] and match["token"] not in ":,;":
            yield match["token"]


def _field(name: str, token: str | None, tokens: Iterator[str], depth: int) -> Fields:
    """Parses a field's value, which starts with `token`. A list gives one pair for each item."""
    if token is None or token in "}>]":
        raise ValueError(f"field {name} has no value")
    if depth > _MAX_DEPTH:
        raise ValueError(f"it nests deeper than {_MAX_DEPTH} levels")
    if token in _CLOSERS:
        return [(name, _message(tokens, _CLOSERS[token], depth + 1))]
    if token == "[":
        items = iter(lambda: next(tokens, None), "]")
        return [field for item in items for field in _field(name, item, tokens, depth + 1)]
    return [(name, re.sub(r"\\(.)", r"\1", token[1:-1]) if token[0] in "\"'" else token)]


def _message(tokens: Iterator[str], closer: str | None, depth: int) -> Fields:
    fields: Fields = []
    while (name := next(tokens, None)) != closer:
        if name is None or name in "{}<>[]":
            raise ValueError("its brackets do not match")
        fields += _field(re.sub(r"\s", "", name), next(tokens, None), tokens, depth)
    return fields


def parse_pbtxt(text: str) -> Fields:
    """Parses protobuf text into (name, value) pairs. Raises ValueError for invalid text."""
    return _message(_tokens(text), None, 0)


def values_of(fields: Fields, name: str) -> list[str]:
    """Returns every scalar that has this field name, at any depth."""
    found = []
    for key, value in fields:
        if not isinstance(value, str):
            found += values_of(value, name)
        elif key == name:
            found.append(value)
    return found
