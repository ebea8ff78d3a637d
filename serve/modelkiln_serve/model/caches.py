"""Works out what a model keeps between tokens: KV caches in some layers, states in others."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from modelkiln_serve.model.gguf_header import GgufHeader
from modelkiln_serve.model.settings import StateKind

_RECURRENT_KINDS = {"mamba", "mamba2", "conv", "linear_attention", "hybrid"}
_STATELESS_KINDS = {"mlp", "moe"}
_SSM_SIZES = ("mamba_d_state", "ssm_state_size", "state_size")
# Nemotron-H spells its layers in letters.
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class KvLayer(NamedTuple):
    """The shape of one layer's KV cache."""

    heads: int
    key: int
    value: int
    """The widths of one head's key and value."""
    windowed: bool = False
    latent: int = 0
    """With latent attention, the width of the one vector that a runtime may cache instead."""


class Caches(NamedTuple):
    """All that a model keeps between the tokens of one request."""

    kv_layers: list[tuple[KvLayer, int]]
    """Each kind of layer that has a KV cache, and how many there are of it."""
    state: int = 0
    """The number of values in one request's recurrent state, over all layers."""
    state_kind: StateKind | None = None
    """The kind of that state. It is known from a config, but not from a GGUF."""


def first_of(config: Mapping[str, Any], *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


def _at(value: Any, layer: int) -> Any:
    """Returns a setting's value for one layer. Some models give a list, with one for each."""
    return value[layer % len(value)] if isinstance(value, list) and value else value


def _layer_kinds(config: Mapping[str, Any], layers: int) -> list[str]:
    """Lists each layer's kind, such as `attention` or `mamba`, however the family states it."""
    if kinds := first_of(config, "layer_types", "layers_block_type"):
        return list(kinds)
    if pattern := config.get("hybrid_override_pattern"):
        return [_LETTERS.get(letter, "attention") for letter in pattern]
    if not _state_of_a_layer(config):
        return ["attention"] * layers
    attending = first_of(config, "attn_layer_indices", "full_attn_idxs") or ()
    if period := first_of(config, "attn_layer_period", "full_attention_interval"):
        attending = range(config.get("attn_layer_offset", period - 1), layers, period)
    elif "attn_layer_indices" not in config and not attending and "num_attention_heads" in config:
        return ["hybrid"] * layers
    return ["attention" if layer in attending else "mamba" for layer in range(layers)]


def _state_space(inner: int, state: int, groups: int, kernel: int) -> int:
    """Counts the values of a Mamba layer's state, with those that its convolution keeps."""
    return inner * state + (kernel - 1) * (inner + 2 * groups * state)


def _state_of_a_layer(config: Mapping[str, Any]) -> int:
    """Counts the values in one recurrent layer's state. It is 0 for a model without such layers."""
    hidden = config.get("hidden_size") or 0
    if kernel := config.get("linear_conv_kernel_dim"):
        inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys = config["linear_key_head_dim"], config["linear_num_key_heads"]
        return _state_space(inner, *keys, kernel)
    if state := first_of(config, *_SSM_SIZES):
        by_heads = (config.get("mamba_num_heads") or 0) * (config.get("mamba_head_dim") or 0)
        expanded = hidden * (first_of(config, "mamba_expand", "expand") or 2)
        groups = first_of(config, "mamba_n_groups", "mamba_ngroups", "n_groups") or 0
        kernel = first_of(config, "mamba_d_conv", "conv_kernel") or 4
        return _state_space(
            config.get("mamba_d_ssm") or by_heads or expanded, state, groups, kernel
        )
    return int(hidden * (config.get("conv_L_cache", 1) - 1))


def global_attention_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sizes of Gemma 4's full-attention layers under their older config keys.

    Later versions of transformers save them layer by layer instead.
    """
    layer: Mapping[str, Any] = next(iter((config.get("per_layer_config") or {}).values()), {})
    older = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    is_gemma = str(config.get("model_type")).startswith("gemma4")
    return {name: layer[key] for key, name in older.items() if is_gemma and key in layer}


def caches_from_config(config: Mapping[str, Any], layers: int, usual: KvLayer) -> Caches:
    """Derives a model's caches from its config. `usual` is an ordinary attention layer's."""
    config = {**config, **global_attention_keys(config)}
    if (rank := config.get("kv_lora_rank")) and (rope := config.get("qk_rope_head_dim")):
        key, value = config["qk_nope_head_dim"] + rope, config["v_head_dim"]
        usual = KvLayer(config["num_attention_heads"], key, value, latent=rank + rope)
    wide = usual
    if width := config.get("global_head_dim"):
        shares_values = config.get("attention_k_eq_v")
        heads = (shares_values and config.get("num_global_key_value_heads")) or usual.heads
        wide = KvLayer(heads, width, width)
    kinds = _layer_kinds(config, layers)
    # Gemma's last layers read the cache of earlier ones.
    own = kinds[: len(kinds) - (config.get("num_kv_shared_layers") or 0)]
    without_cache = (_RECURRENT_KINDS | _STATELESS_KINDS) - {"hybrid"}
    found = Counter(
        usual._replace(windowed=True) if kind == "sliding_attention" else wide
        for kind in own
        if kind not in without_cache
    )
    recurrent = sum(kind in _RECURRENT_KINDS for kind in kinds)
    state = recurrent * _state_of_a_layer(config)
    kind: StateKind = "ssm" if first_of(config, *_SSM_SIZES) else "linear"
    return Caches(list(found.items()), state, kind if state else None)


def caches_from_gguf(header: GgufHeader, layers: int, usual: KvLayer) -> Caches:
    """Derives a GGUF's caches from its header. Each layer's kind follows from its tensors."""
    parts: dict[int, set[str]] = defaultdict(set)
    for tensor in header.tensors:
        prefix, number, part = [*tensor.name.split("."), "", ""][:3]
        if prefix == "blk" and number.isdecimal():
            parts[int(number)].add(part)

    def setting(key: str, layer: int = 0) -> int:
        return int(_at(header.setting(key), layer) or 0)

    # Without a stated pattern every layer counts as full, which can only overestimate.
    pattern = header.setting("attention.sliding_window_pattern")
    unused = setting("attention.shared_kv_layers") + setting("nextn_predict_layers")
    found: Counter[KvLayer] = Counter()
    for layer in range(layers - unused):
        if parts[layer] and "attn_output" not in parts[layer]:
            continue
        windowed = isinstance(pattern, list) and bool(_at(pattern, layer))
        key, value = (
            (windowed and setting(f"attention.{part}_length_swa"))
            or setting(f"attention.{part}_length")
            or usual.key
            for part in ("key", "value")
        )
        heads = setting("attention.head_count_kv", layer) or usual.heads
        latent = key if setting("attention.key_length_mla") else 0
        found[KvLayer(heads, key, value, windowed, latent)] += 1
    recurrent = sum(not {"ssm_conv1d", "shortconv"}.isdisjoint(names) for names in parts.values())
    sizes = ("inner_size", "state_size", "group_count", "conv_kernel")
    state = _state_space(*(setting(f"ssm.{size}") for size in sizes))
    state = state or setting("embedding_length") * max(0, setting("shortconv.l_cache") - 1)
    return Caches(list(found.items()), recurrent * state)
