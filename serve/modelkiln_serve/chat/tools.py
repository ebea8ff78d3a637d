"""Simplifies a tool's schema until the template can render all of it.

Some templates write a schema in a notation of their own. They fail on a keyword that they do not
expect, or pass over it. What they cannot write goes into a description, as JSON.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from modelkiln_serve.chat.dialect import Dialect
from modelkiln_serve.chat.history import Tool
from modelkiln_serve.engines.base import RefusedError

Json = dict[str, Any]

_WORD = re.compile(r"[A-Za-z0-9]+")
_SCALARS = ("string", "integer", "number", "boolean")


def renderable_tool(tool: Tool, dialect: Dialect) -> Tool:
    """Returns the first form of a tool that the template renders with nothing left out.

    If every form loses something, it returns the first that renders at all.
    """
    if not dialect.lists_tools:
        return tool
    words, rendered = set(_words(tool["function"])), None
    for form in (tool | {"function": function} for function in _forms(tool["function"])):
        if text := dialect.samples(dialect.tool_use.conventions, [form]).prompt:
            if all(word in text for word in words):
                return form
            rendered = rendered or form
    if rendered:
        return rendered
    message = f"The model's chat template cannot render the tool {tool['function']['name']}."
    raise RefusedError(message, "tools", "chat_template_error")


def _forms(function: Json) -> Iterator[Json]:
    """Yields ever plainer forms of a function: as sent, with flat properties, and with none."""
    none = {"type": "object", "properties": {}}
    # Clients may leave these keys out, and some templates need them.
    function = function | {"description": "", "parameters": none} | function
    yield function
    rest = dict(function["parameters"])
    properties, required = rest.pop("properties", {}), rest.pop("required", [])
    if isinstance(properties, dict):
        flat = {name: _flat(schema) for name, schema in properties.items()}
        yield function | {
            "description": _with_schema(function["description"], rest, "type", "$schema", "title"),
            "parameters": none | {"properties": flat, "required": required},
        }
    description = _with_schema(function["description"], function["parameters"])
    yield function | {"description": description, "parameters": none | {"required": []}}


def _flat(schema: Any) -> Json:
    """Reduces a property's schema to one type, and moves the rest into its description."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    description, kind = str(rest.pop("description", "")), _main_type(rest)
    said = ("title", "type") if rest.get("type") == kind else ("title",)
    flat: Json = {"type": kind, "description": _with_schema(description, rest, *said)}
    if kind == "array":
        item = _main_type(rest.get("items"))
        flat["items"] = {"type": item if item in _SCALARS else "object"}
    return flat


def _main_type(schema: Any) -> str:
    """Picks the one JSON type that best stands for a schema. `string` is the fallback."""
    match schema:
        case {"type": str(kind)} if kind in (*_SCALARS, "array", "object"):
            return kind
        case {"type": [*kinds]}:
            return _main_type({"anyOf": [{"type": kind} for kind in kinds]})
        case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]}:
            return _main_type(next((one for one in options if one != {"type": "null"}), None))
        case {"enum": [first, *_]} | {"const": first}:
            return {bool: "boolean", int: "integer", float: "number"}.get(type(first), "string")
        case {"$ref": _} | {"properties": _}:
            return "object"
    return "string"


def _with_schema(description: str, schema: Json, *left_out: str) -> str:
    """Appends a schema to a description as JSON, without the keys in `left_out`."""
    rest = {key: value for key, value in schema.items() if key not in left_out}
    if not rest or rest == {"additionalProperties": False}:
        return description
    return f"{description} JSON Schema: {json.dumps(rest, ensure_ascii=False)}".lstrip()


def _words(node: Any) -> Iterator[str]:
    """Yields the longest word of each property name, description and allowed value.

    Only a word can be looked for in the prompt, since templates escape and trim the rest.
    """
    if isinstance(node, dict):
        properties, options = node.get("properties"), node.get("enum")
        texts = [node.get("description"), node.get("const")]
        texts += properties if isinstance(properties, dict) else []
        texts += options if isinstance(options, list) else []
        for text in texts:
            if type(text) in (str, int) and (found := _WORD.findall(str(text))):
                yield max(found, key=len)
    if isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            yield from _words(inner)
