"""Translates the turns and content blocks of a Messages request into chat messages."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from modelkiln_serve.api.bodies import Part
from modelkiln_serve.api.reply import Json

_REQUIRED_KEYS = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "search_result": ("source", "content"),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
    "compaction": (),
}
_ONLY_FROM = {"tool_use": "assistant", "tool_result": "user"}


def as_blocks(content: Any) -> Any:
    return [_text(content)] if isinstance(content, str) else content


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


Blocks = Annotated[list["Block"], Field(fail_fast=True), BeforeValidator(as_blocks)]


class Source(Part):
    type: str
    media_type: str | None = None
    data: str = ""
    url: str = ""
    content: Blocks = Field(default_factory=list)


class Block(Part):
    """A content block of any type. `_REQUIRED_KEYS` lists the types that the server reads."""

    type: str
    text: str = ""
    source: Annotated[
        Source | None, BeforeValidator(lambda s: {"type": "url", "url": s} if type(s) is str else s)
    ] = None
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    tool: Json = Field(default_factory=dict)
    content: Blocks = Field(default_factory=list)
    is_error: bool = False
    status: str = ""
    thinking: str = ""
    foreign: Json = Field(default_factory=dict)
    """The whole block, if its type is none of those that the server reads."""

    @model_validator(mode="before")
    @classmethod
    def _keep_unknown_whole(cls, data: Any) -> Any:
        """Moves a block of an unknown type into `foreign`, so that its keys are not validated."""
        if not isinstance(data, dict) or not isinstance(kind := data.get("type"), str):
            return data
        return (
            data | {"foreign": None} if kind in _REQUIRED_KEYS else {"type": kind, "foreign": data}
        )

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        self.require(self.type, *_REQUIRED_KEYS.get(self.type, ()))
        return self

    def parts(self) -> list[Json]:
        """Converts the block to a chat's content parts. `ContentPart` handles unknown types."""
        if self.foreign:
            return [self.foreign]
        if self.type == "text":
            return [_text(self.text)]
        if self.type == "tool_reference":
            return [_text(f"The tool {self.tool_name} can be called.")]
        if self.type == "compaction":
            return parts_of(self.content)
        if not (source := self.source):
            return []
        if self.type == "image" and source.type in ("base64", "url"):
            url = source.url if source.type == "url" else f"data:;base64,{source.data}"
            return [{"type": "image_url", "image_url": url}]
        heading = [_text(line) for line in (self.title, self.context) if line]
        if self.type == "search_result":
            return [*heading, _text(source.url), *parts_of(self.content)]
        if source.type == "text":
            return [*heading, _text(source.data)]
        if source.type == "content":
            return [*heading, *parts_of(source.content)]
        about = source.model_dump(include={"media_type", "url"}, exclude_defaults=True)
        return [*heading, {"type": self.type, **about}]


def parts_of(blocks: list[Block]) -> list[Json]:
    return [part for block in blocks for part in block.parts()]


class Turn(Part):
    """One message of a Messages request."""

    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    clear_at: Literal["next_user_message", "never"] = "never"

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> Self:
        if self.role != "system":
            self.require(self.role, "content")
        for block in self.content:
            if _ONLY_FROM.get(block.type, self.role) != self.role:
                raise ValueError(f"only the {_ONLY_FROM[block.type]} can send {block.type}")
        return self

    def as_chat(self) -> list[Json]:
        """Converts the turn to chat messages: one for each tool result, then one for the rest."""
        results, calls = [], []
        for block in self.content:
            if block.type == "tool_result":
                failed = block.is_error or block.status == "failed"
                parts = [_text("Error:")] * failed + parts_of(block.content)
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}
                )
            elif block.type == "tool_use":
                function = {"name": block.name, "arguments": json.dumps(block.input)}
                calls.append({"id": block.id, "function": function})
        thinking = "\n".join(block.thinking for block in self.content if block.thinking)
        own: Json = {"role": self.role, "content": parts_of(self.content), "tool_calls": calls}
        own["reasoning_content"] = thinking or None
        says_nothing = not own["content"] and (results or self.role == "system")
        return results if says_nothing else [*results, own]
