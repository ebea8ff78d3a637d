"""Validates the body of a Responses request, and translates it into a `ChatRequest`."""

from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NoReturn

from pydantic import BaseModel, Field, field_validator

from modelkiln_serve.api.bodies import ModelRequest, validated
from modelkiln_serve.api.openai.requests import MAX_TOOLS, ChatRequest, TokenLimit
from modelkiln_serve.api.reply import Json
from modelkiln_serve.api.responses.items import Item, Reasoning, Text, messages_of
from modelkiln_serve.api.responses.tools import Tool, Toolbox, ToolChoice, Tools

_LOGPROBS = "message.output_text.logprobs"


class ResponsesRequest(ModelRequest):
    """The body of /v1/responses and of its token count."""

    without_effect: ClassVar[frozenset[str]] = ModelRequest.without_effect | {
        *("access_programs", "background_options", "context_management"),
        *("image", "max_tool_calls", "personality", "storage_routing", "stream_options"),
        "truncation",
    }

    previous_response_id: None = None
    conversation: None = None
    prompt: None = None
    background: Literal[False] = False
    input: list[Item] = Field(min_length=1, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: Literal[0] = 0
    include: list[str] = Field([], fail_fast=True)
    stream: bool = False
    tools: Tools = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    client_metadata: Any = None
    """Identifies Codex, the only client that sends it. The published protocol lacks it."""

    @field_validator("previous_response_id", "conversation", "prompt", mode="plain")
    @classmethod
    def _needs_state(cls, _: Any) -> NoReturn:
        raise ValueError("this server stores nothing; send the whole conversation as input")

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, include: list[str]) -> list[str]:
        """Refuses log-probabilities. Other values concern items that this server never makes."""
        if _LOGPROBS in include:
            raise ValueError(f"{_LOGPROBS} is not supported; use /v1/chat/completions")
        return include

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _is_choice(cls, choice: Any) -> Any:
        if isinstance(choice, dict):
            return ToolChoice.model_validate(choice)
        if choice not in ("none", "auto", "required"):
            raise ValueError("must be none, auto, required or a tool")
        return choice

    @cached_property
    def offered(self) -> dict[str, Tool]:
        """Returns the tools after the history's changes, by the names that the model sees."""
        toolbox = Toolbox(self.tools)
        for item in self.input:
            toolbox.update(item.tools)
        return toolbox.offered()

    def as_chat(self) -> ChatRequest:
        items, choice, text, reasoning = self.input, self.tool_choice, self.text, self.reasoning
        for item in items:
            text, reasoning = item.text or text, item.reasoning or reasoning
        if self.instructions:
            items = [Item.model_validate({"role": "system", "content": self.instructions}), *items]
        chat = self.model_dump(
            include={"model", "temperature", "top_p", "stream", "parallel_tool_calls"}
        )
        chat |= {
            "messages": messages_of(items),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_chat() for tool in self.offered.values()],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(self.offered),
            "response_format": text.format.as_chat(),
            "reasoning_effort": reasoning.effort,
        }
        return validated(ChatRequest, chat)

    def echo(self) -> Json:
        """Returns the settings that a response repeats."""
        choice, kept = self.tool_choice, {"instructions", "max_output_tokens", "reasoning"}
        kept |= {"temperature", "top_p", "parallel_tool_calls"}
        # A schema can hold 1e999, which only this mode writes as JSON.
        dump = partial(BaseModel.model_dump, mode="json")
        return dump(self, include=kept) | {
            "tools": [dump(tool, exclude_unset=True) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else dump(choice, exclude_unset=True),
            "text": dump(self.text, by_alias=True, exclude_none=True),
        }
