"""The body of a Messages request, and the chat request that it stands for."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from modelkiln_serve.api.bodies import ModelRequest, Part, validated
from modelkiln_serve.api.openai.requests import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    StopString,
    TokenLimit,
    ToolName,
)
from modelkiln_serve.api.reply import Json

_NEEDED = {
    "text": ("text",),
    "image": ("source",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "thinking": ("thinking",),
    "redacted_thinking": (),
}
_ONLY_FROM = {"tool_use": "assistant", "tool_result": "user"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list["Block"], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Source(Part):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Block(Part):
    type: Literal["text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str = ""
    source: Source | None = None
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Blocks = Field(default_factory=list)
    is_error: bool = False
    thinking: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.require(self.type, *_NEEDED[self.type])
        return self


def _parts(blocks: list[Block]) -> list[Json]:
    def part(block: Block) -> Json:
        if not (source := block.source):
            return {"type": "text", "text": block.text}
        url = source.url if source.type == "url" else f"data:;base64,{source.data}"
        return {"type": "image_url", "image_url": url}

    return [part(block) for block in blocks if block.type in ("text", "image")]


class Turn(Part):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> Self:
        for block in self.content:
            if _ONLY_FROM.get(block.type, self.role) != self.role:
                raise ValueError(f"only the {_ONLY_FROM[block.type]} can send {block.type}")
        return self

    def as_chat(self) -> list[Json]:
        results, calls = [], []
        for block in self.content:
            if block.type == "tool_result":
                parts = _as_blocks("Error:") * block.is_error + _parts(block.content)
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}
                )
            elif block.type == "tool_use":
                function = {"name": block.name, "arguments": json.dumps(block.input)}
                calls.append({"id": block.id, "function": function})
        thinking = "\n".join(block.thinking for block in self.content if block.thinking)
        own: Json = {"role": self.role, "content": _parts(self.content), "tool_calls": calls}
        own["reasoning_content"] = thinking or None
        return results if results and not own["content"] else [*results, own]


class Tool(Part):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.require(self.type, *["name"] * (self.type == "tool"))
        return self


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ModelRequest):
    without_effect: ClassVar[frozenset[str]] = ModelRequest.without_effect | {
        "cache_control",
        "context_management",
        "inference_geo",
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field(default_factory=list)
    max_tokens: TokenLimit | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[StopString] = Field([], max_length=16, fail_fast=True)
    stream: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def as_chat(self) -> ChatRequest:
        messages = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        messages += [message for turn in self.messages for message in turn.as_chat()]
        choice, thinks = self.tool_choice, self.thinking.type != "disabled"
        chat = self.model_dump(
            include={"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}
        )
        chat |= {
            "messages": messages,
            "continue_final_message": self.messages[-1].role == "assistant",
            "stop": self.stop_sequences,
            "tools": [
                _function(name=one.name, description=one.description, parameters=one.input_schema)
                for one in self.tools
            ],
            "tool_choice": _CHOICES.get(choice.type) or _function(name=choice.name),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks},
            "reasoning_effort": self.output_config.effort if thinks else None,
        }
        if wanted := self.output_config.format or self.output_format:
            chat["response_format"] = {"type": wanted.type, wanted.type: {"schema": wanted.schema_}}
        return validated(ChatRequest, chat)


def _function(**function: Any) -> Json:
    return {"type": "function", "function": function}
