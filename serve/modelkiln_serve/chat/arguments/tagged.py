"""Parses arguments that stand between tags, as in `<parameter=city>Rome</parameter>`.

The tags are not listed here. They are derived from what the template writes around SAMPLE.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import regex

from modelkiln_serve.chat.arguments.base import (
    SAMPLE,
    Arguments,
    Json,
    ParsedArguments,
    UnfinishedError,
)
from modelkiln_serve.chat.arguments.values import property_of, typed, types_of
from modelkiln_serve.chat.patterns import (
    TYPE,
    atoms,
    compiled,
    pattern_of,
    shared_atoms,
    split_after,
)

_SAMPLE = re.compile("(.*?)".join(f"{k}(.*?){v}" for k, v in SAMPLE.items()) + "(.*)", re.DOTALL)
_CDATA = re.compile(r"<!\[CDATA\[(.*)\]\]>", re.DOTALL)


@dataclass(frozen=True)
class TaggedArguments(Arguments):
    """Arguments that each read `before_key` KEY `before_value` VALUE `after_value`."""

    before_key: str
    before_value: str
    after_value: str
    after_last: str
    """The tag that ends the call. Until it comes, more arguments may follow."""
    string_type: str | None
    """The markup's word for the string type, if its tags name types."""

    style = "tagged"

    @classmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        if not (found := _SAMPLE.search(text)):
            return None
        before_string, between, before_number, _, _, rest = found.groups()
        after_value, before_key = split_after(between, shared_atoms(atoms(between), atoms(rest)))
        pairs = zip(atoms(before_string), atoms(before_number), strict=False)
        string_type = next((one for one, other in pairs if one != other), None)
        if string_type:
            before_string = TYPE.join(before_string.rsplit(string_type, 1))
        first = compiled(pattern_of(before_key) + r"\s*\Z").search(text, 0, found.start())
        closed, tail = split_after(rest, len(atoms(after_value)))
        if not (first and all(map(atoms, (before_key, before_string, after_value, tail)))):
            return None
        style = cls(before_key, before_string, after_value, atoms(tail)[0], string_type)
        return style, first.start(), found.start(6) + len(closed)

    @property
    def markup(self) -> str:
        return f"{self.before_key} {self.before_value} {self.after_value} {self.after_last}"

    def read(self, text: str, start: int, schema: Json) -> ParsedArguments:
        key, value_end, call_end = _patterns(self)
        arguments = {}
        while not (over := call_end.match(text, start, partial=True)) or over.partial:
            if not (named := key.match(text, start, partial=True)):
                raise UnfinishedError if over else ValueError("no argument")
            if named.partial or not (ended := value_end.search(text, named.end())):
                raise UnfinishedError
            value, start = self._unwrapped(text[named.end() : ended.start()]), ended.end()
            types = types_of(property_of(schema, named["key"], schema), schema)
            said_string = self.string_type and named["type"] == self.string_type
            if said_string and (not types or "string" in types):
                types = {"string"}
            arguments[named["key"]] = typed(value, types)
        return ParsedArguments(arguments, start)

    def _unwrapped(self, value: str) -> str:
        """Strips the line breaks that the template adds around a value, and any CDATA wrapper."""
        if self.before_value.endswith("\n"):
            value = value.removeprefix("\n")
        if self.after_value.startswith("\n"):
            value = value.removesuffix("\n")
        return found[1] if (found := _CDATA.fullmatch(value)) else value


@lru_cache(maxsize=64)
def _patterns(style: TaggedArguments) -> tuple[regex.Pattern[str], ...]:
    """Compiles the patterns of an argument's key, of a value's end and of the call's end."""
    key, last = pattern_of(style.before_key), pattern_of(style.after_last)
    patterns = (
        rf"\s*{key}\s*(?P<key>[^<>\"\n]+?)\s*{pattern_of(style.before_value)}",
        # A value can hold the closing tag itself.
        rf"{pattern_of(style.after_value)}(?=\s*(?:{key}|{last}))",
        rf"\s*{last}",
    )
    return tuple(map(compiled, patterns))
