"""Parses MiniMax-M3's arguments: an XML element for each key, and `item` elements for a list."""

import re
from dataclasses import dataclass
from typing import Any, Self

from modelkiln_serve.chat.arguments.base import (
    KEYS,
    SAMPLE,
    Arguments,
    Json,
    ParsedArguments,
    UnfinishedError,
)
from modelkiln_serve.chat.arguments.values import options_of, property_of, typed, types_of

Children = list[tuple[str, "Children | str"]]


@dataclass(frozen=True)
class NestedXmlArguments(Arguments):
    """Arguments as XML elements, which nest for lists and objects."""

    prefix: str
    """A token that stands before every tag, so that a value needs no escapes."""

    style = "nested_xml"

    @classmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        first = re.search(rf"<{KEYS[0]}>{SAMPLE[KEYS[0]]}(\S+?)</{KEYS[0]}>", text)
        if not first or (end := text.find(last := f"</{KEYS[-1]}>")) < 0:
            return None
        return cls(first[1]), first.start() - len(first[1]), end + len(last)

    @property
    def markup(self) -> str:
        return self.prefix

    def read(self, text: str, start: int, schema: Json) -> ParsedArguments:
        tags = re.compile(rf"{re.escape(self.prefix)}<(/?)([^<>]*)>")
        opened: list[tuple[str, Children]] = [("", [])]
        for tag in tags.finditer(text, start):
            if not tag[1]:
                opened.append((tag[2], []))
            elif len(opened) == 1:
                return ParsedArguments(
                    {k: _value(v, k, schema, schema) for k, v in opened[0][1]}, start
                )
            else:
                key, children = opened.pop()
                if key != tag[2]:
                    raise ValueError("the tags do not pair up")
                opened[-1][1].append((key, children or text[start : tag.start()]))
            start = tag.end()
        raise UnfinishedError


def _value(content: Children | str, key: str | None, parent: Any, root: Json) -> Any:
    """Converts an element's content to the type that its schema asks for.

    `parent` is the schema of the enclosing element, and `key` is None for a list's item.
    """
    items = (one["items"] for one in options_of(parent, root) if "items" in one)
    schema = next(items, None) if key is None else property_of(parent, key, root)
    types = types_of(schema, root)
    if isinstance(content, str):
        if content.strip() or "string" in types or not types & {"array", "object"}:
            return typed(content, types)
        return [] if "array" in types else {}
    if "array" in types or ("object" not in types and {name for name, _ in content} == {"item"}):
        return [_value(child, None, schema, root) for _, child in content]
    return {name: _value(child, name, schema, root) for name, child in content}
