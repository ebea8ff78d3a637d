"""Defines the serving settings: what a user may ask for, and what an artifact is served with."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from modelkiln_serve.common.sizes import Size

Format = Literal["openvino", "gguf"]
Task = Literal["chat", "completion", "vision", "embeddings", "rerank"]
Pooling = Literal["mean", "cls", "last"]
KvCache = Literal["f16", "q8"]
# The kind of recurrent state: Mamba's, or that of linear attention or a short convolution.
StateKind = Literal["ssm", "linear"]

# llama.cpp decodes at most this many sequences together.
MAX_PARALLEL = 256


class ServeOptions(BaseModel):
    """The `serve` keys of a recipe. What is unset is sized to fit the device."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    context: Annotated[int, Field(ge=64, le=2**24)] | None = None
    """Tokens that one request may hold, prompt and reply together."""
    parallel: Annotated[int, Field(ge=1, le=MAX_PARALLEL)] | None = None
    """Requests that are decoded together."""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """The reply limit of a request that sets none. Unset: the context that is left."""
    memory: Size | None = None
    """The device's memory budget. Unset: what the device really has."""
    kv_cache: KvCache | None = None
    """The KV cache's precision. `q8` takes about half the memory of `f16`, the default."""
    gpu_layers: Annotated[int, Field(ge=1)] | Literal["all", "auto"] | None = None
    """A GGUF's layers on the GPU: `all` (the default), `auto` for as much as fits, or a number."""
    cpu_expert_layers: Annotated[int, Field(ge=0)] | None = None
    """The first layers of a mixture whose experts stay on the CPU. Unset: as few as can be."""

    @field_validator("gpu_layers", mode="before")
    @classmethod
    def _is_a_word_or_a_count(cls, value: Any) -> Any:
        """Gives one message, where pydantic would give one for each member of the union."""
        if value in (None, "all", "auto") or (str(value).isdecimal() and int(value) > 0):
            return value
        none = "; for none, use the device CPU" if str(value) == "0" else ""
        raise ValueError(f"must be all, auto or a number from 1, not {str(value)[:60]!r}{none}")

    def with_defaults(self, settings: Mapping[str, Any]) -> Self:
        """Fills the unset keys from `settings`. A new `gpu_layers` replaces their whole split."""
        earlier = {**settings, "cpu_expert_layers": None} if self.gpu_layers else {**settings}
        return self.model_copy(update=earlier | self.model_dump(exclude_none=True))


class Serving(BaseModel):
    """Resolved settings. The KV cache holds `context` tokens for each of `parallel` requests."""

    model_config = ConfigDict(frozen=True)

    context: int = Field(ge=1)
    parallel: int = Field(ge=1, le=MAX_PARALLEL)
    max_tokens: int | None = None
    kv_cache: KvCache = "f16"
    kv_cache_bytes: int = 0
    gpu_layers: int | None = Field(default=None, ge=1)
    """A GGUF's layers on the GPU, as llama.cpp's `--n-gpu-layers`. None: it has no such limit."""
    cpu_expert_layers: int = Field(default=0, ge=0)
    """The first layers whose experts stay on the CPU, as llama.cpp's `--n-cpu-moe`."""
    state: StateKind | None = None
    """The recurrent state of an IR's layers, which limits what OpenVINO may do with it."""
    stop_token_ids: list[int] = []
    """Tokens that end a reply, besides those that the model's own files name."""
    sampling: dict[str, float] = {}
    """The source's own defaults: temperature, top_p, top_k, min_p, repetition_penalty."""
    parsers: dict[str, str] = {}
    """OpenVINO Model Server's `tool_parser` and `reasoning_parser`, if the template has them."""
    pooling: Pooling | None = None
    """How an embedding model makes one vector of its tokens'."""
    normalize: bool = True
    """Whether an embedding is scaled to length 1."""

    def pinned(self) -> dict[str, Any]:
        """Returns the `ServeOptions` keys that decide its memory and its numbers."""
        keys = {"context", "parallel", "kv_cache", "gpu_layers", "cpu_expert_layers"}
        return self.model_dump(include=keys)
