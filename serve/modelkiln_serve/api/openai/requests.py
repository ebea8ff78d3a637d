"""The bodies of requests, and their limits. An unknown setting is refused, never ignored."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from modelkiln_serve.api.errors import ApiError, quoted

MAX_CHOICES = 128
MAX_MESSAGES = 2048
MAX_TOOLS = 128

# These say nothing about the reply: they are for OpenAI's billing, storage and routing.
_WITHOUT_EFFECT = frozenset(
    {"user", "store", "metadata", "service_tier", "safety_identifier", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TokenLimit = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Part(BaseModel):
    """Clients send messages back with whatever keys they were given, so extra ones pass."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in data.items() if value is not None}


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


class ModelRequest(Part):
    model_config = ConfigDict(extra="forbid")

    model: str


class GenerationRequest(ModelRequest):
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    seed: int | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: list[StopString] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


class CompletionRequest(GenerationRequest):
    prompt: list[str] | list[list[int]]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_list(cls, prompt: Any) -> Any:
        return as_prompts(prompt)


def as_prompts(prompt: Any) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(item) is int for item in value)

    prompts = [prompt] if not isinstance(prompt, list) or is_ids(prompt) else prompt
    if not (all(isinstance(one, str) for one in prompts) or all(map(is_ids, prompts))):
        raise ValueError("must be a string, token ids, or a list of either")
    return prompts


class ImageUrl(Part):
    """`detail` is a hint that has no effect here: a model's own files fix its resolution."""

    url: str


class ContentPart(Part):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_type(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = data.get("type")
        if kind not in ("text", "image_url"):
            raise ValueError(f"the server takes only text and image_url, not {quoted(str(kind))}")
        if (value := data.get(kind)) is None:
            raise ValueError(f"a part of type {kind} needs the key {kind}")
        is_bare_url = kind == "image_url" and isinstance(value, str)
        return {"type": kind, kind: {"url": value} if is_bare_url else value}


class CalledFunction(Part):
    name: str
    arguments: str


class ToolCall(Part):
    id: str
    function: CalledFunction


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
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


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=64)

    @field_validator("tool_choice", mode="plain")
    @classmethod
    def _is_choice(cls, choice: Any) -> Any:
        if isinstance(choice, dict):
            return Tool.model_validate(choice)
        if choice not in ("none", "auto", "required"):
            raise ValueError("must be none, auto, required or a function")
        return choice


Body = TypeVar("Body", bound=ModelRequest)


def parse_body(kind: type[Body], data: bytes) -> Body:
    try:
        # Unlike `json`, this parser limits nesting and refuses NaN and lone surrogates.
        document = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from error
    if not isinstance(document, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    for key, value in document.items():
        if key not in kind.model_fields and key not in _WITHOUT_EFFECT and value is not None:
            message = f"{quoted(key)} is not a setting that this server supports."
            raise ApiError(400, message, key[:100], "unknown_parameter")
    try:
        return kind.model_validate({k: v for k, v in document.items() if k in kind.model_fields})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:100]
        message = f"{param}: {first['msg'].removeprefix('Value error, ')}."
        raise ApiError(400, message, param, "invalid_value") from error
