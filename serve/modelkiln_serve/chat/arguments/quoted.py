"""Parses Gemma's arguments: JSON with bare keys, and a special token in place of each quote."""

import json
import re
from dataclasses import dataclass
from typing import Self

from modelkiln_serve.chat.arguments.base import (
    KEYS,
    SAMPLE,
    Arguments,
    Json,
    ParsedArguments,
    closing_bracket,
    require,
)
from modelkiln_serve.chat.arguments.values import literal


@dataclass(frozen=True)
class QuotedArguments(Arguments):
    """Arguments such as `{city:<q>Rome<q>,days:3}`, where `quote` is the token `<q>`."""

    quote: str

    style = "quoted"

    @classmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        found = re.search(rf"\{{{KEYS[0]}:(<[^<>]+>){SAMPLE[KEYS[0]]}\1[^{{}}]*\}}", text)
        return (cls(found[1]), *found.span()) if found else None

    @property
    def markup(self) -> str:
        return self.quote

    def read(self, text: str, start: int, schema: Json) -> ParsedArguments:
        start, quote = require(text, start, "{"), re.escape(self.quote)
        end = closing_bracket(text, start, rf"{quote}.*?(?:{quote}|\Z)")
        string_or_key = rf"{quote}(.*?){quote}|(?<=[{{,])\s*([^\s:,<{{}}\[\]][^:,<{{}}\[\]]*)(?=:)"
        as_json = re.sub(
            string_or_key,
            lambda found: json.dumps(found[2].strip() if found[2] else found[1]),
            text[start:end],
            flags=re.DOTALL,
        )
        return ParsedArguments(literal(as_json), end)
