"""Adds the config keys that llama.cpp's converter reads, and transformers does not save.

A family's first release has them, and a fine-tune that transformers saved again may not.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from modelkiln.source.saved_settings import with_older_keys

Config = dict[str, Any]


def _sigmoid_router(config: Config) -> Config:
    keys: Config = {"scoring_func": "sigmoid"}
    if kinds := config.get("mlp_layer_types"):
        keys["first_k_dense_replace"] = len(list(takewhile("dense".__eq__, kinds)))
    return keys


def _mimo(config: Config) -> Config:
    shared = ("head_dim", "v_head_dim", "num_attention_heads")
    return {f"swa_{key}": config[key] for key in shared} | {
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "hybrid_layer_pattern": [int("sliding" in kind) for kind in config.get("layer_types", ())],
        "topk_method": "noaux_tc",
        "rope_parameters": {"partial_rotary_factor": config.get("partial_rotary_factor", 1.0)},
        "layernorm_epsilon": config.get("rms_norm_eps"),
    }


_IMPLIED: dict[str, Callable[[Config], Config]] = {
    **dict.fromkeys(
        ("deepseek_v3", "deepseek_v32", "dots1", "exaone_moe", "glm4_moe_lite", "glm_moe_dsa"),
        _sigmoid_router,
    ),
    # Without seq_length, the converter takes the model's width for its context.
    "bloom": lambda _: {"seq_length": 2048},
    "glm": lambda c: {"seq_length": c["max_position_embeddings"]},
    "cohere2": lambda _: {"rotary_pct": 1.0},
    "falcon_h1": lambda c: {"head_dim": c["hidden_size"] // c["num_attention_heads"]},
    "gpt2": lambda c: {"n_ctx": c["n_positions"]},
    "hunyuan_v1_moe": lambda c: {
        "moe_intermediate_size": [c["intermediate_size"]],
        "num_shared_expert": [1],
    },
    "mimo_v2_flash": _mimo,
    "minimax_m2": lambda c: {
        "rotary_dim": int(c["head_dim"] * c.get("partial_rotary_factor", 1)),
        "scoring_func": "sigmoid",
    },
}


def as_first_released(config: Config) -> Config:
    return with_implied_keys(with_older_keys(config))


def with_implied_keys(config: Config) -> Config:
    if implied := _IMPLIED.get(str(config.get("model_type"))):
        for key, value in implied(config).items():
            stated = config.get(key, value)
            config[key] = value | (stated or {}) if isinstance(value, dict) else stated
    return config
