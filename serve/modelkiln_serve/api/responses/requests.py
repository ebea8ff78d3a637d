"""The body of a Responses request, and the chat request that it stands for."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Self

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from modelkiln_serve.api.bodies import ModelRequest, Part, validated
from modelkiln_serve.api.openai.requests import MAX_TOOLS, ChatRequest, TokenLimit, ToolName
from modelkiln_serve.api.reply import Json

_SEARCH = ("web_search", "web_search_preview")
_NEEDED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


class Content(Part):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "input_image"
    ]
    text: str = ""
    image_url: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.require(self.type, "image_url" if self.type == "input_image" else "text")
        return self

    def as_chat(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": self.image_url}
        return {"type": "text", "text": self.text}


def _as_contents(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Contents = Annotated[list[Content], Field(fail_fast=True), BeforeValidator(_as_contents)]


class Item(Part):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: Contents = Field(default_factory=list)
    summary: Contents = Field(default_factory=list)
    output: Contents = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        self.require(self.type, *_NEEDED[self.type])
        return self


def _messages(items: list[Item]) -> list[Json]:
    """An assistant's items in a row are one turn. So are instructions: templates take only one."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            output = [part.as_chat() for part in item.output]
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            continue
        role = item.role.replace("developer", "system")
        if role == "user" or not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": [], "tool_calls": []})
        if item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
        elif item.type == "reasoning":
            texts = (part.text for part in item.content or item.summary)
            messages[-1]["reasoning_content"] = "\n".join(texts)
        else:
            messages[-1]["content"] += [part.as_chat() for part in item.content]
    return messages


class Tool(Part):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None

    def as_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"})}


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    schema_: Json | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("type json_schema needs the key schema")
        return self


class Text(Part):
    format: TextFormat = TextFormat()


class Reasoning(Part):
    effort: str | None = None


class ResponsesRequest(ModelRequest):
    without_effect: ClassVar[frozenset[str]] = ModelRequest.without_effect | {
        "client_metadata",
        "max_tool_calls",
        "stream_options",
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
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    stream: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()

    @field_validator("previous_response_id", "conversation", "prompt", mode="plain")
    @classmethod
    def _needs_state(cls, _: Any) -> NoReturn:
        raise ValueError("this server stores nothing; send the whole conversation as input")

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, items: Any) -> Any:
        return [{"role": "user", "content": items}] if isinstance(items, str) else items

    @field_validator("tools", mode="before")
    @classmethod
    def _without_search(cls, tools: Any) -> Any:
        """Codex offers it with every request, and a model may always leave a tool unused."""
        if not isinstance(tools, list):
            return tools
        return [one for one in tools if not (isinstance(one, dict) and one.get("type") in _SEARCH)]

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _is_choice(cls, choice: Any) -> Any:
        if isinstance(choice, dict):
            return Tool.model_validate(choice)
        if choice not in ("none", "auto", "required"):
            raise ValueError("must be none, auto, required or a function")
        return choice

    def as_chat(self) -> ChatRequest:
        items, choice, wanted = self.input, self.tool_choice, self.text.format
        if self.instructions:
            items = [Item.model_validate({"role": "system", "content": self.instructions}), *items]
        chat = self.model_dump(
            include={"model", "temperature", "top_p", "stream", "parallel_tool_calls"}
        )
        chat |= {
            "messages": _messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": choice.as_chat() if isinstance(choice, Tool) else choice,
            "response_format": {"type": wanted.type, "json_schema": {"schema": wanted.schema_}},
            "reasoning_effort": self.reasoning.effort,
        }
        return validated(ChatRequest, chat)

    def echo(self) -> Json:
        """The settings that a response repeats."""
        choice, kept = self.tool_choice, {"instructions", "max_output_tokens", "reasoning"}
        kept |= {"temperature", "top_p", "tools", "parallel_tool_calls"}
        # A schema can hold 1e999, which only this mode writes as JSON.
        dump = partial(BaseModel.model_dump, mode="json")
        return dump(self, include=kept) | {
            "tool_choice": dump(choice, exclude_none=True) if isinstance(choice, Tool) else choice,
            "text": dump(self.text, by_alias=True, exclude_none=True),
        }
