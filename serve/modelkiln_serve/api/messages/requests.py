"""Validates the body of a Messages request, and translates it into a `ChatRequest`."""

import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from modelkiln_serve.api.bodies import ModelRequest, Part, validated
from modelkiln_serve.api.errors import quoted
from modelkiln_serve.api.messages.blocks import Block, Turn, as_blocks, parts_of
from modelkiln_serve.api.openai.requests import (
    MAX_TOOLS,
    ChatRequest,
    StopString,
    TokenLimit,
    ToolName,
    require_few_messages,
)
from modelkiln_serve.api.reply import Json

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code starts its system prompt with this line, whose values would defeat prefix reuse.
_BILLING_LINE = "x-anthropic-billing-header:"


class Tool(Part):
    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json = Field(default_factory=dict)
    input_examples: list[Json] = Field([], fail_fast=True)

    @field_validator("type")
    @classmethod
    def _is_client_tool(cls, kind: str) -> str:
        if kind != "custom" and not kind.startswith("tool_search_tool"):
            raise ValueError(f"this server has no tool {quoted(kind)}; give one an input_schema")
        return kind

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        self.require(self.type, *["input_schema"] * (self.type == "custom"))
        return self

    def as_chat(self) -> Json:
        examples = (f"Example: {json.dumps(one)}" for one in self.input_examples)
        description = "\n".join(filter(None, [self.description, *examples])) or None
        return _function(name=self.name, description=description, parameters=self.input_schema)


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        self.require(self.type, *["name"] * (self.type == "tool"))
        return self


class Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ModelRequest):
    """The body of /v1/messages and of its token count."""

    without_effect: ClassVar[frozenset[str]] = ModelRequest.without_effect | {
        *("billing_policy", "cache_control", "context_management", "diagnostics", "fallbacks"),
        *("fallback_credit_token", "inference_geo", "resumption", "server_timeout_minutes"),
        "speed",
    }

    messages: Annotated[
        list[Turn], Field(min_length=1, fail_fast=True), BeforeValidator(require_few_messages)
    ]
    system: Annotated[list[Block], BeforeValidator(as_blocks)] = Field([], fail_fast=True)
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
        choice, thinks = self.tool_choice, self.thinking.type != "disabled"
        chat = self.model_dump(
            include={"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}
        )
        chat |= {
            "messages": self._messages(),
            "continue_final_message": self.messages[-1].role == "assistant",
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self._tools() if tool.type == "custom"],
            "tool_choice": _CHOICES.get(choice.type) or _function(name=choice.name),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks},
            "reasoning_effort": self.output_config.effort if thinks else None,
        }
        if wanted := self.output_config.format or self.output_format:
            chat["response_format"] = {"type": wanted.type, wanted.type: {"schema": wanted.schema_}}
        return validated(ChatRequest, chat)

    def _messages(self) -> list[Json]:
        system = [block for block in self.system if not block.text.startswith(_BILLING_LINE)]
        messages = [{"role": "system", "content": parts_of(system)}] if system else []
        users = (index for index, turn in enumerate(self.messages) if turn.role == "user")
        last_user = max(users, default=0)
        for index, turn in enumerate(self.messages):
            if turn.clear_at == "never" or index > last_user:
                messages += turn.as_chat()
        return messages

    def _tools(self) -> list[Tool]:
        """Returns the tools on offer after the turns' additions and removals.

        A tool that a client defers to a tool search is offered at once.
        """
        tools, removed = {tool.name: tool for tool in self.tools}, set()
        for block in (block for turn in self.messages for block in turn.content):
            name = str(block.tool.get("name"))
            if block.type == "tool_removal":
                removed.add(name)
            elif block.type == "tool_addition":
                # It may only name a tool, or define one that another provider runs.
                with suppress(ValidationError):
                    added = Tool.model_validate(block.tool.get("definition"))
                    name, tools[added.name] = added.name, added
                removed.discard(name)
        return [tool for name, tool in tools.items() if name not in removed]


def _function(**function: Any) -> Json:
    return {"type": "function", "function": function}
