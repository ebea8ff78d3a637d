"""Reads the dimensions of a model that decide how much memory it needs to run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.caches import (
    Caches,
    KvLayer,
    caches_from_config,
    caches_from_gguf,
    first_of,
)
from modelkiln_serve.model.gguf_header import GgufHeader
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.split import WeightParts
from modelkiln_serve.model.task import TASKS

ROPE_SWITCH_KEY = "rope.scaling.original_context_length"
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_ASSUMED_CONTEXT = 2048
_MOST_LAYERS = 4096


class ModelShape(BaseModel):
    """A model's dimensions, from its `config.json` or its GGUF header."""

    layers: int = Field(gt=0, le=_MOST_LAYERS)
    hidden: int = Field(gt=0)
    feed_forward: int = Field(gt=0)
    heads: int = Field(gt=0)
    kv_heads: int = Field(gt=0)
    head_dim: int = Field(gt=0)
    vocabulary: int = Field(gt=0)
    max_context: int = Field(gt=0)
    window: int = Field(default=0, ge=0)
    window_layers: int = 0
    """Only kept for the references that version 1 stored."""
    rope_switch: int | None = Field(default=None, gt=0)
    """The length past which LongRoPE takes its long factors, for all of a sequence."""
    caches: Caches = Caches([])
    """Empty in a reference that version 1 stored; memory is never sized from one."""
    task: Task = "chat"
    narrow_cache: bool = False
    """Whether the runtime may keep its KV cache in 8 bits. Our exports ask for 16."""
    parts: WeightParts = WeightParts()
    """What a split can move. It is exact for a GGUF's files, and estimated from a config."""


def _first(config: Mapping[str, Any], *keys: str) -> Any:
    return _largest(first_of(config, *keys))


def _largest(value: Any) -> Any:
    """Returns a setting, or its largest value if each layer has one, which bounds the memory."""
    return max(value, default=None) if isinstance(value, list) else value


def _build_shape(origin: str, caches: Callable[[int, KvLayer], Caches], **sizes: Any) -> ModelShape:
    """Builds a shape, with defaults for the implied sizes. Raises InputError for unusable ones."""
    # A model without attention has no heads.
    hidden, heads = sizes["hidden"], sizes["heads"] or 1
    if isinstance(hidden, int) and isinstance(heads, int):
        implied = {
            "heads": heads,
            "kv_heads": heads,
            "head_dim": hidden // heads,
            "feed_forward": 4 * hidden,
        }
        sizes |= {key: sizes[key] or value for key, value in implied.items()}
    try:
        shape = ModelShape(**sizes | {"max_context": sizes["max_context"] or _ASSUMED_CONTEXT})
        shape.caches = caches(shape.layers, KvLayer(shape.kv_heads, shape.head_dim, shape.head_dim))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{origin} gives no usable size for '{first['loc'][0]}' (found {first['input']!r})"
        ) from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{origin} gives no usable size for its caches: {error}") from error
    return shape


def _rope_switch(config: Mapping[str, Any], positions: Any) -> Any:
    rope, key = first_of(config, "rope_parameters", "rope_scaling"), _ORIGINAL_CONTEXT
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else None
    if not rope or not rope.get("long_factor"):
        return None
    return config.get(key) or rope.get(key) or positions


def gguf_rope_switch(header: GgufHeader) -> int | None:
    if not any(tensor.name.endswith("rope_factors_long.weight") for tensor in header.tensors):
        return None
    switch: int | None = header.setting(ROPE_SWITCH_KEY) or header.setting("context_length")
    return switch


def _estimated_parts(config: Mapping[str, Any], shape: ModelShape) -> WeightParts:
    """Counts parameters as if all layers were alike, each with attention and a gated MLP."""
    count = _first(config, "num_local_experts", "num_experts", "n_routed_experts")
    width = _first(config, "moe_intermediate_size") or shape.feed_forward
    is_mixture = isinstance(count, int) and isinstance(width, int) and count > 1
    experts = 3 * shape.hidden * width * count if is_mixture else 0
    attention = 2 * shape.hidden * shape.head_dim * (shape.heads + shape.kv_heads)
    layer = attention + (experts or 3 * shape.hidden * shape.feed_forward)
    table = shape.vocabulary * shape.hidden
    heads = (0, table) if config.get("tie_word_embeddings") else (table, 0)
    return WeightParts(table, *heads, (layer,) * shape.layers, (experts,) * shape.layers)


def shape_from_config(config: Mapping[str, Any], task: Task = "chat") -> ModelShape:
    """Reads a shape from a Hugging Face `config.json`, whose keys differ among families."""
    config = config.get("text_config") or config
    positions = _first(
        config, "max_position_embeddings", "n_positions", "seq_length", "n_ctx", "max_seq_len"
    )
    if TASKS[task].is_encoder and isinstance(positions, int) and positions % 64 == 2:
        positions -= 2  # RoBERTa's family keeps its first two positions for padding.
    kinds = first_of(config, "layers_block_type", "hybrid_override_pattern") or ()
    attention = config.get("attn_config") or {}
    one_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    shape = _build_shape(
        "config.json",
        partial(caches_from_config, config),
        task=task,
        layers=_first(
            config, "num_hidden_layers", "n_layer", "num_layers", "n_layers", "decoder_layers"
        )
        or len(kinds)
        or None,
        hidden=_first(config, "hidden_size", "n_embd", "d_model", "dim"),
        feed_forward=_first(config, "intermediate_size", "n_inner", "ffn_dim", "hidden_dim"),
        heads=_first(
            config,
            "num_attention_heads",
            "n_head",
            "n_heads",
            "attention_heads",
            "decoder_attention_heads",
            "num_heads",
        ),
        kv_heads=1
        if one_head
        else _first({**config, **attention}, "num_key_value_heads", "num_kv_heads", "kv_n_heads"),
        head_dim=_first(config, "head_dim", "attention_head_dim"),
        vocabulary=_first(config, "vocab_size"),
        max_context=positions,
        window=_first(config, "sliding_window") or 0,
        rope_switch=_rope_switch(config, positions),
    )
    shape.parts = _estimated_parts(config, shape)
    return shape


def shape_from_gguf(header: GgufHeader, task: Task) -> ModelShape:
    return _build_shape(
        "the GGUF's metadata",
        partial(caches_from_gguf, header),
        task=task,
        layers=header.setting("block_count"),
        hidden=header.setting("embedding_length"),
        feed_forward=_largest(header.setting("feed_forward_length")),
        heads=_largest(header.setting("attention.head_count")),
        kv_heads=_largest(header.setting("attention.head_count_kv")),
        head_dim=header.setting("attention.key_length"),
        vocabulary=next(
            (t.shape[0] for t in header.tensors if t.name == "token_embd.weight" and t.shape), None
        ),
        max_context=header.setting("context_length"),
        window=header.setting("attention.sliding_window") or 0,
        rope_switch=gguf_rope_switch(header),
    )
