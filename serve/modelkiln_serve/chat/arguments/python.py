"""Parses Python keyword arguments, as in `(city="Rome", days=3)`. Only literals are evaluated."""

import re
from dataclasses import dataclass
from typing import Self

from modelkiln_serve.chat.arguments.base import (
    KEYS,
    Arguments,
    Json,
    ParsedArguments,
    closing_bracket,
    require,
)
from modelkiln_serve.chat.arguments.values import PYTHON_STRING, python_literal

# LFM's templates do not escape quotes, so a value ends only where the next key or the call does.
_VALUE_END = r"(?=\s*(?:,\s*[\w.-]+\s*=|,?\s*\)))"
_VALUE = "|".join(rf"(?<==){q}(?:[^\\]|\\.?)*?(?:{q}{_VALUE_END}|\Z)" for q in "\"'")
# A key need not be a Python name: `from` and `max-age` are common.
_STRING_OR_KEY = re.compile(rf"({_VALUE})|{PYTHON_STRING}|(?<![\w.-])([\w.-]+)\s*=", re.DOTALL)
_ESCAPE_OR_QUOTE = re.compile(r"""\\.|(["'])""", re.DOTALL)


@dataclass(frozen=True)
class PythonArguments(Arguments):
    """Arguments as the keyword arguments of a Python call."""

    style = "python"

    @classmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        found = re.search(rf"(?<={name})\(\s*{KEYS[0]}\s*=[^()]*\)", text)
        return (cls(), *found.span()) if found else None

    def read(self, text: str, start: int, schema: Json) -> ParsedArguments:
        start = require(text, start, "(")
        end = closing_bracket(text, start, f"{_VALUE}|{PYTHON_STRING}")
        pairs = _STRING_OR_KEY.sub(_as_dict_part, text[start + 1 : end])[:-1]
        arguments = python_literal(f"{{{pairs}}}")
        if not isinstance(arguments, dict):
            raise ValueError("the arguments have no names")
        return ParsedArguments(arguments, end)


def _as_dict_part(found: re.Match[str]) -> str:
    """Rewrites `key=` as `'key':`, and escapes the quotes inside a string value."""
    if value := found[1]:
        inside = _ESCAPE_OR_QUOTE.sub(lambda one: f"\\{one[1]}" if one[1] else one[0], value[1:-1])
        return f'"{inside}"'
    return f"{found[2]!r}:" if found[2] else found[0]
