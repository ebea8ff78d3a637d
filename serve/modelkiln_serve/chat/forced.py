"""Builds the JSON schema and the parser's settings for a tool call that `tool_choice` forces.

The call is written in the model's own format if that is JSON, and otherwise as a plain object with
`name` and `arguments`.
"""

import json
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from modelkiln_serve.chat.arguments.base import Json
from modelkiln_serve.chat.arguments.json_object import JsonArguments
from modelkiln_serve.chat.arguments.values import options_of
from modelkiln_serve.chat.forms import CallForm, Marker
from modelkiln_serve.chat.history import Tool
from modelkiln_serve.chat.patterns import CALL_ID, NAME
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.engines.json_grammar import COMBINING
from modelkiln_serve.engines.schemas import subschemas

CALL_SIGN = "\ue003"
"""Marks an accepted unconstrained call in the worker's text, so the front finds it among prose."""


class AnswerPrefixes(NamedTuple):
    """The text that the server appends to the prompt before it decodes JSON under a schema."""

    plain: str
    after_reasoning: str
    unconstrained: Expectation | None = None
    """How to parse an unconstrained reply, if the model first gets to make its call that way."""


def forced_call(
    tools: list[Tool], expected: Expectation, answer_prefixes: AnswerPrefixes
) -> tuple[Expectation, Json, AnswerPrefixes]:
    """Returns how to parse a forced call, its JSON schema, and the text that goes before it."""
    form, style, prefixes = expected.call_form, JsonArguments("name", "arguments"), answer_prefixes
    only = tools[0]["function"]["name"] if len(tools) == 1 else None
    # If the format has the name before the JSON, the schema cannot offer a choice of tools.
    usable = form and (only or NAME not in form.prefix)
    if form and usable and isinstance(own := form.arguments, JsonArguments) and not own.name_is_key:
        style, placeholders = own, str.maketrans({NAME: only, CALL_ID: "call00000"})
        prefixes = AnswerPrefixes(
            form.prefix.translate(placeholders), form.prefix_after_reasoning.translate(placeholders)
        )
    prefixes = prefixes._replace(unconstrained=expected if form else None)
    bare = CallForm(style, (Marker.of(""), Marker.of(CALL_SIGN)))
    return (
        replace(expected, call_form=bare, named=only, forced=True),
        _schema(tools, style),
        prefixes,
    )


def forced_call_json(name: str, arguments: Json, forced: Expectation) -> str:
    """Serializes a call in the form that decoding under its schema would have given."""
    style = forced.call_form and forced.call_form.arguments
    assert isinstance(style, JsonArguments)
    call = {style.name_key: name, style.arguments_key: arguments} if style.name_key else arguments
    return json.dumps(call, ensure_ascii=False)


def _parameters(tool: Tool) -> Json:
    """Returns a tool's parameter schema, with extra keys forbidden since models invent them.

    Only an object that lists its keys and says nothing about others is closed in this way.
    """
    root = {"type": "object", **deepcopy(tool["function"].get("parameters") or {})}
    nodes = list(subschemas(root))
    # A part of a composed object must let the keys of the other parts pass.
    parts = {id(one) for node in filter(_is_composed, nodes) for one in options_of(node, root)[1:]}
    for node in (node for node in nodes if id(node) not in parts):
        whole = options_of(node, root) if _is_composed(node) else [node]
        says_more = any(one.keys() & {"additionalProperties", "patternProperties"} for one in whole)
        lists = (one.get(key) for one in whole for key in ("properties", "required"))
        names = [n for one in lists if isinstance(one, dict | list) for n in one if type(n) is str]
        is_listed = names or (node is root and not COMBINING & node.keys())
        if is_listed and not says_more and isinstance(own := node.get("properties", {}), dict):
            node["properties"] = dict.fromkeys(names, True) | own
            node["additionalProperties"] = False
    return root


def _is_composed(node: Json) -> bool:
    """Tells whether an object's keys are spread over several schemas, as with `allOf`."""
    has_several = isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1
    return has_several or bool("properties" in node and COMBINING & node.keys())


def _schema(tools: list[Tool], style: JsonArguments) -> Json:
    """Builds the JSON schema of one call to any of these tools."""
    if not style.name_key:
        return _parameters(tools[0])
    options = []
    definitions: Json = {}
    for index, tool in enumerate(tools):
        prefix = f"tool{index}"
        # Each tool's definitions move to the root, where references are resolved.
        moved = _redirect(_parameters(tool), prefix)
        moved.pop("$id", None)
        for section in ("$defs", "definitions"):
            if isinstance(inner := moved.pop(section, None), dict):
                definitions |= {f"{prefix}_{name}": value for name, value in inner.items()}
        definitions[prefix] = moved
        properties = {
            style.name_key: {"const": tool["function"]["name"]},
            style.arguments_key: {"$ref": f"#/$defs/{prefix}"},
        }
        closed = {"required": list(properties), "additionalProperties": False}
        options.append({"type": "object", "properties": properties} | closed)
    return {"anyOf": options, "$defs": definitions}


def _redirect(node: Any, prefix: str) -> Any:
    """Rewrites a tool's `$ref`s to point at its definitions in the combined schema."""
    if isinstance(node, list):
        return [_redirect(item, prefix) for item in node]
    if not isinstance(node, dict):
        return node
    result = {key: _redirect(value, prefix) for key, value in node.items()}
    reference = node.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        for section in ("#/$defs/", "#/definitions/"):
            if reference.startswith(section):
                return result | {"$ref": f"#/$defs/{prefix}_{reference.removeprefix(section)}"}
        result["$ref"] = f"#/$defs/{prefix}{reference[1:]}"
    return result
