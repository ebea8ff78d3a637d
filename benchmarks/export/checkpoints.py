"""Generated checkpoints with the test model's tokenizer: Llamas and mixtures."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedConfig, Qwen3MoeConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}


def base_model() -> Path:
    patterns = ["*.json", "*.txt", "*.md", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns=["*/*"]))


def _with_tokenizer(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for file in base_model().glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


def large_llama(folder: Path, shape: dict[str, int]) -> Path:
    return _with_random_weights(
        folder, LlamaConfig(max_position_embeddings=8192, **_TOKENS, **shape)
    )


def mixture(folder: Path, layers: int) -> Path:
    """Writes a Qwen3 mixture of 15M weights a layer, which is saved as one tensor an expert."""
    config = Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=512,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=64,
        num_experts=36,
        num_experts_per_tok=4,
        moe_intermediate_size=256,
        norm_topk_prob=True,
        tie_word_embeddings=True,
        max_position_embeddings=8192,
        **_TOKENS,
    )
    return _with_random_weights(folder, config)


def _with_random_weights(folder: Path, config: PreTrainedConfig) -> Path:
    """Saves random bf16 weights. Each layer adds little to its input, so 4 bits pass `quality`."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        model.to_empty(device="cpu").tie_weights()
        for name, weight in model.named_parameters():
            if weight.dim() == 1:
                weight.normal_(mean=1, std=0.1)
            else:
                gain = 0.1 if "o_proj" in name or "down_proj" in name else 1
                weight.normal_(std=1 if "embed" in name else gain * weight.shape[-1] ** -0.5)
    model.save_pretrained(_with_tokenizer(folder), max_shard_size="2GB")
    return folder
