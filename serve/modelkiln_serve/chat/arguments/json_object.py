"""Parses JSON arguments: the arguments alone, or one object that holds the tool's name too."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from modelkiln_serve.chat.arguments.base import (
    SAMPLE,
    Arguments,
    Json,
    ParsedArguments,
    UnfinishedError,
    require,
)

# Models put real line breaks into strings.
_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass(frozen=True)
class JsonArguments(Arguments):
    """Arguments as a JSON object: alone, or under `arguments_key` beside the tool's name."""

    name_key: str | None = None
    arguments_key: str | None = None
    name_is_key: bool = False
    """Whether the tool's name is the object's only key, as in {"get_time": {...}}."""

    style = "json"

    @classmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        for start in (index for index, character in enumerate(text) if character == "{"):
            with suppress(ValueError, StopIteration):
                found, end = _decode(text, start)
                if found in (SAMPLE, {name: SAMPLE}):
                    return cls(name_is_key=name in found), start, end
                name_key = next(key for key, value in found.items() if value == name)
                texts = (SAMPLE, json.dumps(SAMPLE))
                return cls(name_key, next(k for k, v in found.items() if v in texts)), start, end
        return None

    def read(self, text: str, start: int, schema: Json) -> ParsedArguments:
        """Parses the object. Invalid JSON counts as unfinished, and becomes text at the end."""
        start = require(text, start, "{")
        try:
            found, end = _decode(text, start)
        except ValueError:
            raise UnfinishedError from None
        if self.name_is_key:
            ((name, arguments),) = found.items()
        elif self.name_key:
            # Models mix up these keys.
            keys = (self.arguments_key, "arguments", "parameters")
            name, arguments = (
                found.get(self.name_key),
                next((found[k] for k in keys if k in found), {}),
            )
        else:
            return ParsedArguments(found, end)
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("not a call")
        return ParsedArguments(arguments, end, name)
