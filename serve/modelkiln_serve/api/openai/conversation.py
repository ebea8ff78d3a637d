"""A request's messages and tools, in the shape that chat templates expect."""

import json
from typing import Any

from pydantic_core import from_json

from modelkiln_serve.api.openai.requests import ChatMessage, ContentPart
from modelkiln_serve.api.openai.vision import IMAGE_MARK
from modelkiln_serve.chat.template import Message
from modelkiln_serve.chat.tool_formats import ToolCallFormat

_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def template_message(message: ChatMessage) -> Message:
    result: Message = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _as_text(message.content or []),
    }
    result |= message.model_dump(
        include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    if message.tool_calls:
        result["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _object_or_text(call.function.arguments),
                },
            }
            for call in message.tool_calls
        ]
    return result


def _as_text(parts: list[ContentPart]) -> str:
    """A newline parts one text from the next. What stands around an image is up to the template."""
    pieces = []
    for index, part in enumerate(parts):
        if index and not (part.image_url or parts[index - 1].image_url):
            pieces.append("\n")
        pieces.append(IMAGE_MARK if part.image_url else part.text)
    return "".join(pieces)


def _object_or_text(arguments: str) -> Any:
    """Templates turn arguments into JSON themselves; a string would be quoted twice."""
    try:
        return from_json(arguments or "{}")
    except ValueError:
        return arguments


def spell_out_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that would drop tools: writes them into the messages, in the Hermes form."""
    plain = [_spell_out(message) for message in messages]
    if not tools:
        return plain
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    instructions = _TOOL_INSTRUCTIONS.format(tools=listing)
    # The first message is used whatever its role, since some templates refuse a system turn.
    first = plain[0]
    parts = [first["content"], instructions]
    content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
    return [first | {"content": content}, *plain[1:]]


def _spell_out(message: Message) -> Message:
    if message["role"] == "tool":
        content = f"<tool_response>\n{message['content']}\n</tool_response>"
        return {"role": "user", "content": content}
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", [])
    ]
    if not calls:
        return message
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}


def call_schema(tools: list[dict[str, Any]], form: ToolCallFormat) -> dict[str, Any]:
    """The JSON schema of one call to any of these tools."""
    options = []
    definitions: dict[str, Any] = {}
    for index, tool in enumerate(tools):
        function, prefix = tool["function"], f"tool{index}"
        parameters = function.get("parameters") or {"properties": {}, "additionalProperties": False}
        # Each tool's definitions move to the root, where references are resolved.
        moved = _redirect({"type": "object", **parameters}, prefix)
        for section in ("$defs", "definitions"):
            if isinstance(inner := moved.pop(section, None), dict):
                definitions |= {f"{prefix}_{name}": value for name, value in inner.items()}
        definitions[prefix] = moved
        options.append(
            {
                "type": "object",
                "properties": {
                    "name": {"const": function["name"]},
                    form.arguments_key: {"$ref": f"#/$defs/{prefix}"},
                },
                "required": ["name", form.arguments_key],
                "additionalProperties": False,
            }
        )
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
