"""Converts an argument's bare text to the type that the tool's schema asks for."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from modelkiln_serve.chat.arguments.base import Json

PYTHON_STRING = r""""(?:[^"\\]|\\.?)*+"?|'(?:[^'\\]|\\.?)*+'?"""

_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}
_STRING_OR_WORD = re.compile(rf"{PYTHON_STRING}|\b(?:true|false|null)\b", re.DOTALL)
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPE_NAMES |= {dict: "object", type(None): "null"}
# Bounds the walk in `options_of`, since references can form a cycle.
_MOST_OPTIONS = 64


def python_literal(text: str) -> Any:
    """Evaluates a Python literal that may also hold `true`, `false`, `null` or raw line breaks."""

    def as_python(found: re.Match[str]) -> str:
        return _JSON_WORDS.get(found[0]) or found[0].replace("\n", r"\n").replace("\r", r"\r")

    try:
        return ast.literal_eval(_STRING_OR_WORD.sub(as_python, text.strip()))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("not a literal") from error


def literal(text: str) -> Any:
    """Parses a text as JSON, or else as a Python literal."""
    try:
        return json.loads(text, strict=False)
    except ValueError:
        return python_literal(text)


def options_of(schema: Any, root: Json) -> list[Json]:
    """Returns the schema and all that it reaches through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    found = [schema] if isinstance(schema, dict) else []
    for option in found:
        inner = [option.get(key) for key in ("anyOf", "oneOf", "allOf")]
        more = [one for listed in inner if isinstance(listed, list) for one in listed]
        if isinstance(reference := option.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            more.append(target)
        found += [one for one in more if isinstance(one, dict)][: _MOST_OPTIONS - len(found)]
    return found


def property_of(schema: Any, key: str, root: Json) -> Any:
    """Returns the schema of one key of an object, or None if it has none."""
    options = options_of(schema, root)
    listed = (one["properties"] for one in options if isinstance(one.get("properties"), dict))
    others = (one["additionalProperties"] for one in options if "additionalProperties" in one)
    return next((one[key] for one in listed if key in one), next(others, None))


def types_of(schema: Any, root: Json) -> set[str]:
    """Returns the JSON types that a schema allows, or an empty set if it does not say."""
    types: set[str] = set()
    for option in options_of(schema, root):
        named, values = option.get("type", []), option.get("enum", [])
        types.update(map(str, named if isinstance(named, list) else [named]))
        values = [option["const"]] if "const" in option else values
        if isinstance(values, list):
            types.update(_TYPE_NAMES[type(one)] for one in values)
    return types


def typed(text: str, types: set[str]) -> Any:
    """Parses a text as a literal, or returns it as a string.

    It stays a string if it does not parse, for the client to judge, or if `types` allows a string
    and not the parsed type.
    """
    if types != {"string"}:
        with suppress(ValueError, TypeError, RecursionError):
            value = literal(text)
            name = _TYPE_NAMES.get(type(value), "string")
            fits = (
                "string" not in types or name in types or (name == "integer" and "number" in types)
            )
            if name != "string" and fits:
                json.dumps(value, allow_nan=False)
                return value
    return text
