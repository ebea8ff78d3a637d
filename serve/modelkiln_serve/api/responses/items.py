"""Translates the input items of a Responses request into chat messages."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from modelkiln_serve.api.bodies import Part
from modelkiln_serve.api.notes import note_for, readable
from modelkiln_serve.api.openai.requests import FREE_TEXT
from modelkiln_serve.api.reply import Json
from modelkiln_serve.api.responses.tools import SEARCH, ToolChanges, shown_name

_REQUIRED_KEYS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("output",),
    "reasoning": (),
    "additional_tools": (),
    "configuration_update": (),
}
_REFUSED = {
    "item_reference": "this server stores nothing; set store to false, and send whole items",
    "compaction_trigger": "this server does not compact; ask the model for a summary",
}
_TEXTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def _as_chat_part(part: Any) -> Any:
    """Converts a content part to a chat's. `ContentPart` handles unknown types."""
    match part:
        case {"type": kind} if kind in _TEXTS:
            if not isinstance(part.get("text"), str):
                raise ValueError(f"type {kind} needs the key text")
            return {"type": "text", "text": part["text"]}
        case {"type": "input_image" | "computer_screenshot", "image_url": str(url)}:
            return {"type": "image_url", "image_url": url}
        case {"type": "input_file"}:
            return {"type": "input_file", "file": {k: v for k, v in part.items() if k != "type"}}
        case {"type": str()}:
            return part
    raise ValueError("must be a JSON object with a type")


Parts = Annotated[
    list[Annotated[Json, BeforeValidator(_as_chat_part)]],
    Field(fail_fast=True),
    BeforeValidator(_as_parts),
]


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("type json_schema needs the key schema")
        return self

    def as_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_}}


class Text(Part):
    format: TextFormat = TextFormat()


class Reasoning(Part):
    effort: str | None = None


def _as_known_item(kind: str, item: Json) -> Json:
    """Rewrites another tool's call or output as a function's, and any other item as a note."""
    call_id, output = item.get("call_id"), item.get("output")
    details = {key: value for key, value in item.items() if key != "type"}
    if kind.endswith("_output"):
        result = {"type": "function_call_output", "call_id": call_id or item.get("id")}
        if kind == f"{SEARCH}_output":
            return result | {
                "output": "The tools found can now be called.",
                "tools": item.get("tools"),
            }
        if kind == "computer_call_output":
            output = [output]
        elif kind != "custom_tool_call_output":
            output = json.dumps(readable(details), ensure_ascii=False)
        return result | {"output": output}
    if call_id:
        call = {"type": "function_call", "call_id": call_id, "name": kind.removesuffix("_call")}
        if kind == "custom_tool_call":
            call |= {"name": item.get("name"), "namespace": item.get("namespace")}
            arguments = {FREE_TEXT: item.get("input")}
        else:
            arguments = item.get("arguments") or readable(details)
        return call | {"arguments": json.dumps(arguments)}
    if kind == "image_generation_call":
        item = item | {"result": None}
    return {"role": "assistant" if kind.endswith("_call") else "user", "content": note_for(item)}


class Item(Part):
    """An input item. A type that is not in `_REQUIRED_KEYS` is first rewritten to one that is."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    output: Parts = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    tools: ToolChanges | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_type(cls, data: Any) -> Any:
        match data:
            case {"type": str(kind)} if kind not in _REQUIRED_KEYS and kind not in _REFUSED:
                return _as_known_item(kind, data)
            case {"id": _} if not data.get("type") and "role" not in data:
                return {"type": "item_reference"}
        return data

    @field_validator("type")
    @classmethod
    def _needs_no_state(cls, kind: str) -> str:
        if kind in _REFUSED:
            raise ValueError(_REFUSED[kind])
        return kind

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        self.require(self.type, *_REQUIRED_KEYS[self.type])
        return self


def messages_of(items: list[Item]) -> list[Json]:
    """Converts items to chat messages.

    Consecutive assistant items become one turn. So do consecutive instructions, since templates
    take only one system message.
    """
    messages: list[Json] = []

    def turn(role: str) -> Json:
        if role == "user" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        if item.type == "message":
            turn(item.role.replace("developer", "system"))["content"] += item.content
        elif item.type == "function_call":
            function = {"name": shown_name(item.namespace, item.name), "arguments": item.arguments}
            turn("assistant")["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "reasoning" and (parts := item.content or item.summary):
            own = turn("assistant")
            texts = [own.get("reasoning_content"), *(part.get("text") for part in parts)]
            own["reasoning_content"] = "\n".join(str(text) for text in texts if text)
    return messages
