"""Validates the bodies of OpenAI's requests. The other chat protocols become a `ChatRequest`."""

import base64
import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from modelkiln_serve.api.bodies import ModelRequest, Part
from modelkiln_serve.api.errors import ApiError, quoted
from modelkiln_serve.api.notes import note_for

MAX_BIASES = 1024
MAX_CHOICES = 128
MAX_MESSAGES = 2048
MAX_TOOLS = 128
# The one argument of the function that stands for a tool whose input is free text.
FREE_TEXT = "input"
_INSTRUCTING = ("system", "developer")

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TokenLimit = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class StreamOptions(Part):
    include_usage: bool = False


class JsonSchemaFormat(Part):
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("type json_schema needs the key json_schema")
        return self

    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(ModelRequest):
    """The settings that chat and text completions share."""

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """llama.cpp's name for `repetition_penalty`."""
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    seed: int | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({})
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: list[StopString] = Field([], max_length=16, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    ignore_eos: bool = False

    @field_validator("max_tokens", "max_completion_tokens", mode="before")
    @classmethod
    def _no_limit(cls, limit: Any) -> Any:
        return None if limit == -1 else limit

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"has {len(biases)} tokens, over the limit of {MAX_BIASES}")
        return biases

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: list[str] | list[list[int]]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_list(cls, prompt: Any) -> Any:
        return as_prompts(prompt)


def as_prompts(prompt: Any) -> list[Any]:
    """Turns a text, a list of token ids, or a list of either into a list of prompts."""

    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(item) is int for item in value)

    prompts = [prompt] if not isinstance(prompt, list) or is_ids(prompt) else prompt
    if not (all(isinstance(one, str) for one in prompts) or all(map(is_ids, prompts))):
        raise ValueError("must be a string, token ids, or a list of either")
    return prompts


class ImageUrl(Part):
    """An image's URL. `detail` is ignored, since a model's own files fix its resolution."""

    url: str


class ContentPart(Part):
    """A text or an image in a message. A part of any other type becomes a text with a note."""

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None
    stands_for: str | None = None
    """The type that the client sent, if that cannot be read and `text` is a note about it."""

    @model_validator(mode="before")
    @classmethod
    def _by_type(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(kind := data.get("type"), str):
            return data
        if kind not in ("text", "refusal", "image_url"):
            if text := _text_file(data.get("file")):
                return {"type": "text", "text": text}
            return {"type": "text", "text": note_for(data), "stands_for": kind}
        if (value := data.get(kind)) is None:
            raise ValueError(f"a part of type {kind} needs the key {kind}")
        if kind != "image_url":
            return {"type": "text", "text": value}
        return {"type": kind, kind: {"url": value} if isinstance(value, str) else value}

    def replace_with_note(self, why: str) -> None:
        self.type, self.text, self.image_url = "text", f"[An image is left out here. {why}]", None


def _text_file(file: Any) -> str | None:
    """Returns the name and content of a text file that is sent as a data URL, or else None."""
    match file:
        case {"file_data": str(url)} if url.startswith(("data:text/", "data:application/json")):
            with suppress(ValueError):
                text = base64.b64decode(url.partition(";base64,")[2], validate=True).decode()
                return text and f"{file.get('filename') or 'A file'}:\n{text}"
    return None


class CalledFunction(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_function(cls, data: Any) -> Any:
        match data:
            case {"custom": {"name": name, "input": text}}:
                arguments = json.dumps({FREE_TEXT: text})
                return data | {"function": {"name": name, "arguments": arguments}}
        return data


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    """Has no limit of its own: a reply can hold any number of calls, and comes back as history."""
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_keys(cls, data: Any) -> Any:
        """Accepts the older form of calls and results, and a refusal or audio as the content."""
        match data:
            case {"role": "function", "name": name}:
                content = data.get("content") or ""
                return data | {"role": "tool", "tool_call_id": name, "content": content}
            case {"function_call": {"name": name} as call} if not data.get("tool_calls"):
                return data | {"tool_calls": [{"id": name, "function": call}]}
            case {"refusal": str(refusal)} if not data.get("content"):
                return data | {"content": refusal}
            case {"audio": dict()} if not data.get("content"):
                return data | {"content": [{"type": "audio"}]}
        return data

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.role == "tool" and self.tool_call_id is None:
            raise ValueError("a tool message needs tool_call_id")
        return self


class Function(Part):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


def require_few_messages(messages: Any) -> Any:
    """Refuses too many messages as an overflow, which makes an agent shorten its history."""
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        message = f"The chat has {len(messages)} messages, over the limit of {MAX_MESSAGES}."
        raise ApiError(400, message, "messages", "context_length_exceeded")
    return messages


class ChatRequest(GenerationRequest):
    """The body of /v1/chat/completions, into which the other chat protocols are translated."""

    messages: Annotated[
        list[ChatMessage],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(require_few_messages),
    ]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=64)
    continue_final_message: bool = False
    prediction: Any = None
    modalities: list[Literal["text"]] = Field([], fail_fast=True)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _is_choice(cls, choice: Any) -> Any:
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            return AllowedTools.model_validate(choice.get("allowed_tools"))
        if isinstance(choice, dict):
            return Tool.model_validate(choice)
        if choice not in ("none", "auto", "required"):
            raise ValueError("must be none, auto, required or a function")
        return choice

    @model_validator(mode="after")
    def _new_message_is_readable(self) -> Self:
        """Refuses a part that cannot be read if the user has just sent it. History gets a note."""
        if (index := self.new_message_index) is None:
            return self
        for number, part in enumerate(self.messages[index].content or []):
            if (kind := part.stands_for) is not None:
                message = (
                    f"The last message has a part of type {quoted(kind)}, and this server "
                    "reads only text, and images that are sent whole or by URL. Send its text."
                )
                code = "documents_not_supported" if kind == "document" else "invalid_value"
                raise ApiError(400, message, f"messages.{index}.content.{number}", code)
        return self

    @property
    def new_message_index(self) -> int | None:
        """Returns the index of the message that the user has just sent and can still change.

        All others are history. So are the user messages right after a tool result, since agents put
        the tools' files there.
        """
        turns = [i for i, one in enumerate(self.messages) if one.role not in _INSTRUCTING]
        roles = [self.messages[index].role for index in turns]
        before = next((role for role in reversed(roles) if role != "user"), None)
        return turns[-1] if roles[-1:] == ["user"] and before != "tool" else None

    def predicted_text(self) -> str:
        """Returns the text of `prediction`. That is only a hint, so any other shape is ignored."""
        match self.prediction:
            case {"content": str(text)}:
                return text
            case {"content": list(parts)}:
                texts = (part.get("text") for part in parts if isinstance(part, dict))
                return "".join(text for text in texts if isinstance(text, str))
        return ""

    def as_chat(self) -> Self:
        return self
