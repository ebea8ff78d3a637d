"""Adapts a config's saved settings to the converters, and names those that are not served."""

from itertools import product
from pathlib import Path
from typing import Any

from modelkiln.source.small_files import write_json
from modelkiln_serve.common.documents import read_json, read_optional_json
from modelkiln_serve.model.caches import global_attention_keys

_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id")
# Keys of generation_config.json that change transformers' replies, each with its neutral value.
_UNSERVED: dict[str, object] = dict.fromkeys(
    (
        "suppress_tokens",
        "begin_suppress_tokens",
        "bad_words_ids",
        "sequence_bias",
        "force_words_ids",
        "stop_strings",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
        "min_length",
        "min_new_tokens",
        "max_new_tokens",
        "max_time",
        "epsilon_cutoff",
        "eta_cutoff",
        "top_h",
        "penalty_alpha",
        "dola_layers",
        "exponential_decay_length_penalty",
        "watermarking_config",
        "token_healing",
    )
) | dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1)
_UNSERVED["max_length"] = 20
# Keys of config.json that change no logits and can break a run, each with its neutral value.
_TRAINING_ONLY: dict[str, object] = {
    **dict.fromkeys(("output_router_logits", "output_attentions", "output_hidden_states"), False),
    **dict.fromkeys(("gradient_checkpointing", "torchscript"), False),
    **dict.fromkeys(("attn_implementation", "_attn_implementation", "experts_implementation")),
    "return_dict": True,
}
_FORCED_TOKENS = ("forced_bos_token_id", "forced_eos_token_id")


def correct_settings(folder: Path) -> list[str]:
    """Corrects in place what training tools left in the configs, and returns what it changed."""
    changes = []
    for file in (folder / "config.json", folder / "generation_config.json"):
        settings = read_optional_json(file)
        for part, key in product((settings, settings.get("text_config") or {}), _TOKEN_KEYS):
            if isinstance(part.get(key), int) and part[key] < 0:
                changes.append(f"{key} {part[key]} in {file.name} is taken to mean none")
                part[key] = None
                write_json(file, settings)
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config
    if length := _stretched_context(text):
        changes.append(
            f"max_position_embeddings is raised to {length}, which its YaRN scaling gives"
        )
        text["max_position_embeddings"] = length
        write_json(folder / "config.json", config)
    if on := [key for key, off in _TRAINING_ONLY.items() if text.get(key, off) != off]:
        changes += [f"{key}, which only training or a GPU needs, is dropped" for key in on]
        for key in on:
            del text[key]
        write_json(folder / "config.json", config)
    if keys := global_attention_keys(text):
        changes.append(f"per_layer_config is read as {' and '.join(keys)}")
        del text["per_layer_config"]
        text.update(keys)
        write_json(folder / "config.json", config)
    return changes


def _stretched_context(config: dict[str, Any]) -> int | None:
    """Returns the context that YaRN gives, if that exceeds max_position_embeddings.

    Model cards tell users to add YaRN, and leave that key as it was. The length that the model was
    trained for is written into the RoPE settings, since the raised key no longer tells it.
    """
    parameters = config.get("rope_parameters") or {}
    for rope in (config.get("rope_scaling"), parameters, parameters.get("full_attention")):
        if isinstance(rope, dict) and "yarn" in (rope.get("rope_type"), rope.get("type")):
            stated, factor = config.get("max_position_embeddings"), rope.get("factor")
            if not isinstance(stated, int) or not isinstance(factor, int | float):
                return None
            trained = config.get("original_max_position_embeddings") or stated
            trained = rope.get("original_max_position_embeddings") or trained
            rope["original_max_position_embeddings"], length = trained, int(factor * trained)
            return length if length > stated else None
    return None


def unserved_settings(folder: Path) -> list[str]:
    """Returns a warning if the source has generation settings that the server does not apply."""
    # Before generation_config.json existed, they stood in config.json.
    file = next(filter(Path.exists, (folder / "generation_config.json", folder / "config.json")))
    saved = read_json(file)
    keys = [key for key, neutral in _UNSERVED.items() if saved.get(key) and saved[key] != neutral]
    keys += [key for key in _FORCED_TOKENS if saved.get(key) is not None]
    warning = (
        f"{file.name} sets {', '.join(keys)}, which the server does not apply, so replies can "
        "differ from transformers'; requests can send stop, logit_bias and max_tokens"
    )
    return [warning] if keys else []


def with_older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with the RoPE and dtype keys that it had before transformers 5.

    Older code fails on a key that has moved, or silently uses its default.
    """
    config = {
        key: with_older_keys(value) if key == "text_config" and value else value
        for key, value in config.items()
    }
    by_layer = config.get("rope_parameters") or {}
    rope = by_layer.get("full_attention") or by_layer
    older = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    older["rope_local_base_freq"] = (by_layer.get("sliding_attention") or {}).get("rope_theta")
    older["torch_dtype"] = config.get("dtype")
    if str(config.get("model_type")).startswith("gpt_neox"):
        older |= {
            "rotary_emb_base": older["rope_theta"],
            "rotary_pct": older["partial_rotary_factor"],
        }
    if (kind := rope.get("rope_type", "default")) != "default":
        scaling = {key: value for key, value in rope.items() if key not in older}
        older["rope_scaling"] = scaling | {"type": kind}
    return config | {k: v for k, v in older.items() if v is not None and config.get(k) is None}
