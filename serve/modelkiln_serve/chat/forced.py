"""A forced call is JSON under a schema: in the model's own form where that allows, else plain."""

from dataclasses import replace
from typing import Any, NamedTuple

from modelkiln_serve.chat.arguments.base import Json
from modelkiln_serve.chat.arguments.json_object import JsonArguments
from modelkiln_serve.chat.forms import CallForm, Marker
from modelkiln_serve.chat.history import Tool
from modelkiln_serve.chat.patterns import CALL_ID, NAME
from modelkiln_serve.chat.reply import Expectation


class Leads(NamedTuple):
    """What the server writes for the model before JSON under a schema."""

    plain: str
    after_reasoning: str


def forced_call(
    tools: list[Tool], expected: Expectation, answer_leads: Leads
) -> tuple[Expectation, Json, Leads]:
    form, style, leads = expected.call_form, JsonArguments("name", "arguments"), answer_leads
    only = tools[0]["function"]["name"] if len(tools) == 1 else None
    # A name outside the JSON cannot be left to the model's choice.
    usable = form and (only or NAME not in form.lead)
    if form and usable and isinstance(own := form.arguments, JsonArguments) and not own.name_is_key:
        style, holes = own, str.maketrans({NAME: only, CALL_ID: "call00000"})
        leads = Leads(form.lead.translate(holes), form.lead_after_reasoning.translate(holes))
    bare = CallForm(style, (Marker.of(""),))
    return replace(expected, call_form=bare, named=only, forced=True), _schema(tools, style), leads


def _parameters(tool: Tool) -> Json:
    none = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(tool["function"].get("parameters") or none)}


def _schema(tools: list[Tool], style: JsonArguments) -> Json:
    """Of one call to any of these tools."""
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
