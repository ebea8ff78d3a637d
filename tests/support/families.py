"""A tiny model of any text family: its default config, with every size made small.

As a program, it builds the families that it is given, each into a folder of that name.
"""

import inspect
import json
import shutil
import sys
from pathlib import Path

from modelkiln.source.prompts import quality_texts
from tests.support.tiny import TOKENIZER_FILES, edit_weights, save_with_random_weights

_SIZES = {
    "hidden_size n_embd d_model n_embed word_embed_proj_dim": 64,
    "intermediate_size n_inner ffn_dim decoder_ffn_dim intermediate_size_mlp ffn_hidden_size": 128,
    "encoder_ffn_dim dense_intermediate_size prefix_dense_intermediate_size": 128,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 4,
    "num_attention_heads n_head n_heads attention_heads decoder_attention_heads": 2,
    "encoder_attention_heads": 2,
    "num_key_value_heads num_kv_heads": 1,
    "head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank": 32,
    "index_head_dim": 128,
    "qk_rope_head_dim rotary_dim": 16,
    "max_position_embeddings n_positions max_seq_len original_max_position_embeddings": 512,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads": 2,
    "n_group topk_group first_k_dense_replace num_dense_layers n_shared_experts": 1,
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim mamba_headdim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads mamba_n_heads mamba_num_heads": 4,
    "mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size": 16,
    "n_groups mamba_n_groups": 1,
    "vocab_size vocab_size_per_layer_input": 49152,
    "hidden_size_per_layer_input": 32,
    "query_pre_attn_scalar": 32,
    "attention_multiplier": 0.18,
    "bos_token_id": 1,
    "eos_token_id pad_token_id decoder_start_token_id": 2,
}
SIZES = {key: size for keys, size in _SIZES.items() for key in keys.split()}
PIECES = 640
_GEMMA = {"vocab_size": PIECES, "bos_token_id": 2, "eos_token_id": [1, 5], "pad_token_id": 0}
_WINDOWED = {"sliding_window": 64}
_LATENT = {"num_key_value_heads": 2, "head_dim": 16}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_GEMMA4 = _WINDOWED | {"layer_types": _ALTERNATING, "global_head_dim": 64}
_CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN35 = {"rope_parameters": _MROPE | {"mrope_interleaved": True, "partial_rotary_factor": 0.25}}
# What a family's published models have, where its default config differs or ties sizes together.
SETTINGS = {
    "afmoe": _WINDOWED | {"mup_enabled": True},
    "bitnet": {"tie_word_embeddings": True},
    "gemma3n_text": _GEMMA
    | _WINDOWED
    | {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5,
        "num_hidden_layers": 25,
        "num_kv_shared_layers": 5,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": PIECES,
    },
    "zaya": _GEMMA | {"num_experts_per_tok": 1, "num_key_value_heads": 2},
    "hunyuan_v1_moe": {"moe_topk": [2] * 4},
    "laguna": _WINDOWED | {"layer_types": ["full_attention"] + ["sliding_attention"] * 3},
    "mellum": _WINDOWED | {"layer_types": _ALTERNATING},
    "olmoe": {"num_key_value_heads": 2},
    "phi": {"num_key_value_heads": 2},
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 32},
    "bamba": {"attn_layer_indices": [1, 3]},
    "codegen": {"n_head": 4},
    "cohere2": _WINDOWED,
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {
            "hidden_size": 64,
            "ffn_hidden_size": 128,
            "moe_num_experts": 4,
            "moe_top_k": 2,
        },
    },
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": {"head_dim": 128, "o_groups": 2, "o_lora_rank": 32},
    "dots1": {"num_key_value_heads": 2},
    # llama.cpp gives a sliding window only to the size that has one, by its 64 layers.
    "exaone4": {"sliding_window": None, "layer_types": ["full_attention"] * 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | _WINDOWED,
    "gemma3_text": _GEMMA | _WINDOWED | {"num_hidden_layers": 6},
    "gemma4_text": _GEMMA | _GEMMA4 | {"vocab_size_per_layer_input": PIECES},
    "gemma4_unified_text": _GEMMA | _GEMMA4,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _LATENT,
    "gpt_neo": {"num_heads": 2, "attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": _CONVOLVING,
    "lfm2_moe": _CONVOLVING,
    "mamba2": {"num_heads": 4},
    "minicpm3": _LATENT,
    "mistral": {"sliding_window": None},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "mamba", "moe"]},
    "qwen3_5_moe_text": _QWEN35,
    "qwen3_5_text": _QWEN35,
    "youtu": _LATENT,
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "n_mamba_heads": 4,
        "num_key_value_heads": 2,
    },
}
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def train_sentencepiece(folder, **options):
    import sentencepiece

    for name in TOKENIZER_FILES:
        (folder / name).unlink(missing_ok=True)
    lines = (line for _, text in quality_texts(None) for line in text.split("\n"))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            vocab_size=PIECES,
            model_type="bpe",
            byte_fallback=True,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
            **options,
        )


def give_gemma_tokenizer(folder, markers=(), template=_GEMMA_TEMPLATE, **settings):
    from transformers import AutoTokenizer

    markers = ["<start_of_turn>", "<end_of_turn>", *markers]
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    pieces = {"eos_piece": "<eos>", "bos_piece": "<bos>", "control_symbols": [*markers, "<mask>"]}
    train_sentencepiece(folder, add_dummy_prefix=False, **ids, **pieces)
    config = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}
    config |= {"additional_special_tokens": markers, "chat_template": template} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "saved")
    shutil.copy(folder / "saved" / "tokenizer.json", folder)
    shutil.rmtree(folder / "saved")


def tiny_config(family, **changes):
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[family]
    keys = inspect.signature(kind).parameters.keys() | {"pad_token_id"}
    settings = {key: size for key, size in SIZES.items() if key in keys}
    return kind(**settings | SETTINGS.get(family, {}) | changes)


def make_family(folder, family, **changes):
    save_with_random_weights(folder, config := tiny_config(family, **changes))
    if family.startswith(("gemma3n", "gemma4")):
        # They leave the scale of attention to this norm; unscaled, any rounding changes the reply.
        edit_weights(folder, lambda t: [t[name].mul_(0.2) for name in t if "q_norm" in name])
    if family == "gemma3n_text":
        # llama.cpp needs 20 layers and more of it, over which random weights blow up any rounding.
        edit_weights(folder, lambda t: [t[name].mul_(0.2) for name in t if ".post_" in name])
    if config.vocab_size == PIECES:
        give_gemma_tokenizer(folder)
    return folder


def _runs(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, min_new_tokens=2)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        try:
            _runs(make_family(Path(sys.argv[1]) / name, name))
        except Exception as error:
            shutil.rmtree(Path(sys.argv[1]) / name, ignore_errors=True)
            print(json.dumps({name: f"{type(error).__name__}: {error}"}), flush=True)
