"""The dimensions of a model that decide how much memory it needs to run."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.gguf_header import GgufHeader
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS

_ASSUMED_CONTEXT = 2048


class ModelShape(BaseModel):
    layers: int = Field(gt=0)
    hidden: int = Field(gt=0)
    feed_forward: int = Field(gt=0)
    heads: int = Field(gt=0)
    kv_heads: int = Field(gt=0)
    head_dim: int = Field(gt=0)
    vocabulary: int = Field(gt=0)
    max_context: int = Field(gt=0)
    window: int = Field(default=0, ge=0)
    window_layers: int = Field(default=0, ge=0)
    """Layers that attend only to the last `window` tokens."""
    task: Task = "chat"
    narrow_cache: bool = False
    """Whether the runtime may keep its KV cache in 8 bits. Our exports ask for 16."""


def _first(config: Mapping[str, Any], *keys: str) -> Any:
    return _largest(next((config[key] for key in keys if config.get(key)), None))


def _largest(value: Any) -> Any:
    """Some models give one value a layer; the largest bounds the memory."""
    return max(value, default=None) if isinstance(value, list) else value


def _checked(origin: str, **sizes: Any) -> ModelShape:
    hidden, heads = sizes["hidden"], sizes["heads"]
    if isinstance(hidden, int) and isinstance(heads, int) and heads:
        implied = {"kv_heads": heads, "head_dim": hidden // heads, "feed_forward": 4 * hidden}
        sizes |= {key: sizes[key] or value for key, value in implied.items()}
    try:
        return ModelShape(**sizes | {"max_context": sizes["max_context"] or _ASSUMED_CONTEXT})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{origin} gives no usable size for '{first['loc'][0]}' (found {first['input']!r}); "
            "only transformers are supported"
        ) from error


def shape_from_config(config: Mapping[str, Any], task: Task = "chat") -> ModelShape:
    """From a Hugging Face `config.json`."""
    config = config.get("text_config") or config
    positions = _first(config, "max_position_embeddings", "n_positions", "seq_length", "n_ctx")
    if TASKS[task].is_encoder and isinstance(positions, int) and positions % 64 == 2:
        positions -= 2  # RoBERTa's family keeps its first two positions for padding.
    layer_types = config.get("layer_types") or []
    return _checked(
        "config.json",
        task=task,
        layers=_first(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers"),
        hidden=_first(config, "hidden_size", "n_embd", "d_model", "dim"),
        feed_forward=_first(config, "intermediate_size", "n_inner", "ffn_dim", "hidden_dim"),
        heads=_first(config, "num_attention_heads", "n_head", "n_heads", "attention_heads"),
        kv_heads=1 if config.get("multi_query") else _first(config, "num_key_value_heads"),
        head_dim=_first(config, "head_dim"),
        vocabulary=_first(config, "vocab_size"),
        max_context=positions,
        window=_first(config, "sliding_window") or 0,
        window_layers=list(layer_types).count("sliding_attention"),
    )


def shape_from_gguf(header: GgufHeader, task: Task) -> ModelShape:
    pattern = header.setting("attention.sliding_window_pattern")
    return _checked(
        "the GGUF's metadata",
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
        # Without a stated pattern every layer counts as full, which can only overestimate.
        window_layers=pattern.count(True) if isinstance(pattern, list) else 0,
    )
