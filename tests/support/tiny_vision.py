"""Tiny generated vision checkpoints, in the file layout of the published ones."""

import json
from pathlib import Path

from tests.support.families import give_gemma_tokenizer, tiny_config
from tests.support.tiny import DEFAULTS, edit_weights, smol_file

# As in the published models, the embedding has more rows than the tokenizer has tokens.
TEXT = DEFAULTS | {"vocab_size": 49184, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6}
PIXELS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}

# LLaVA's template takes typed parts only, and puts a message's images before its text.
LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content if part.type == 'image' %}{{ '<image>\\n' }}{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_tiny_llava(folder, seed=0):
    """Every image becomes 16 tokens."""
    folder = Path(folder)
    ids = _write_tokenizer(folder, ["<image>"], LLAVA_TEMPLATE, "LlavaProcessor")
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
    }
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "image_token_index": ids["<image>"],
        "image_seq_length": 16,
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "tie_word_embeddings": False,
        "text_config": TEXT | {"model_type": "llama", "tie_word_embeddings": False},
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "CLIPImageProcessor",
        "processor_class": "LlavaProcessor",
        "size": {"shortest_edge": 56},
        "crop_size": {"height": 56, "width": 56},
    }
    processor = {
        "processor_class": "LlavaProcessor",
        "image_token": "<image>",
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    _write(folder / "preprocessor_config.json", preprocessor | PIXELS)
    _write(folder / "processor_config.json", processor)
    renames = {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.": "",
    }
    return _write_model(folder, config, renames, seed)


def make_tiny_qwen_vl(folder, seed=0):
    """An image becomes a token for each square of 28 pixels: from 4 to 256 of them."""
    folder = Path(folder)
    names = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    ids = _write_tokenizer(folder, names, QWEN_TEMPLATE, "Qwen2_5_VLProcessor")
    vision = {
        # llama.cpp's converter cannot name the merger's tensors with fewer than three layers.
        "depth": 4,
        "hidden_act": "silu",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "in_chans": 3,
        "out_hidden_size": TEXT["hidden_size"],
        "patch_size": 14,
        "spatial_merge_size": 2,
        "spatial_patch_size": 14,
        "temporal_patch_size": 2,
        "tokens_per_second": 2,
        "window_size": 112,
        "fullatt_block_indexes": [1, 3],
    }
    config = TEXT | {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "hidden_act": "silu",
        "rope_theta": 1000000.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
        "use_sliding_window": False,
        "tie_word_embeddings": False,
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen2_5_VLProcessor",
        "min_pixels": 4 * 28 * 28,
        "max_pixels": 256 * 28 * 28,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    _write(folder / "preprocessor_config.json", preprocessor | PIXELS)
    renames = {"model.language_model.": "model.", "model.visual.": "visual."}
    return _write_model(folder, config, renames, seed)


def make_tiny_qwen35(folder, seed=0):
    """A hybrid decoder that sees, with the head for multi-token prediction that releases have."""
    folder = Path(folder)
    names = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    ids = _write_tokenizer(folder, names, QWEN_TEMPLATE, "Qwen3VLProcessor")
    text = tiny_config("qwen3_5_text", vocab_size=TEXT["vocab_size"], max_position_embeddings=1024)
    vision = {"depth": 3, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 64, "patch_size": 16}
    vision |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "deepstack_visual_indexes": []}
    keys = ("vision_start", "vision_end", "image", "video")
    config = {f"{key}_token_id": token for key, token in zip(keys, ids.values(), strict=True)} | {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text.to_diff_dict() | {"mtp_num_hidden_layers": 1},
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 256 * 32 * 32},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    _write(folder / "preprocessor_config.json", preprocessor | PIXELS)
    _write_model(folder, config, {}, seed)
    head = "model.language_model.norm.weight"
    edit_weights(folder, lambda saved: saved.update({"mtp.norm.weight": saved[head].clone()}))
    return folder


def make_tiny_gemma4(folder, seed=0):
    """It sees and hears, and has an embedding for each layer."""
    (folder := Path(folder)).mkdir(parents=True)
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
    marks |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    named = {f"{key}_token": text for key, text in marks.items() if key != "video"}
    give_gemma_tokenizer(folder, marks.values(), processor_class="Gemma4Processor", **named)
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tower = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32, "patch_size": 16}
    vision |= {"position_embedding_size": 1024, "default_output_length": 70}
    text = tiny_config("gemma4_text", num_kv_shared_layers=2, max_position_embeddings=2048)
    config = {f"{key}_token_id": ids[text] for key, text in marks.items()} | {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text.to_dict(),
        "vision_config": tower | vision,
        "audio_config": tower | {"output_proj_dims": 64},
    }
    images = {"max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    processor = {
        "processor_class": "Gemma4Processor",
        "image_seq_length": 70,
        "image_processor": images | {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    _write(folder / "processor_config.json", processor)
    _write_model(folder, config, {}, seed)
    _write(folder / "generation_config.json", {"eos_token_id": [1, ids["<end_of_turn>"]]})
    return folder


def _write(path, document):
    path.write_text(json.dumps(document, indent=1), encoding="utf-8")


def _write_tokenizer(folder, added, template, processor):
    """SmolLM2's, with more special tokens. Returns their ids."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer, config = (
        json.loads(smol_file(name).read_bytes())
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    ids = {text: index for index, text in enumerate(added, DEFAULTS["vocab_size"])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for text, index in ids.items():
        entry = {"content": text, "special": True} | flags
        tokenizer["added_tokens"].append({"id": index} | entry)
        config["added_tokens_decoder"][str(index)] = entry
    _write(folder / "tokenizer.json", tokenizer)
    config |= {"chat_template": template, "processor_class": processor}
    _write(folder / "tokenizer_config.json", config)
    _write(folder / "chat_template.json", {"chat_template": template})
    return ids


def _write_model(folder, config, renames, seed):
    """`save_pretrained` would write tensor names and a config that the converters misread."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForImageTextToText

    _write(folder / "config.json", config | {"torch_dtype": "bfloat16"})
    tokens = {key: value for key, value in DEFAULTS.items() if key.endswith("_token_id")}
    _write(folder / "generation_config.json", tokens)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.from_pretrained(folder), dtype=torch.float32
    )
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name in model.all_tied_weights_keys:
            continue
        # The usual small weights give flat logits, which hide every error.
        if tensor.dim() > 1:
            is_table = tensor.shape[0] == model.config.get_text_config().vocab_size
            tensor.normal_(std=0.25 if is_table else tensor[0].numel() ** -0.5)
        else:
            tensor.add_(torch.randn_like(tensor) * (0.05 if "bias" in name else 0.1))
        old = next((prefix for prefix in renames if name.startswith(prefix)), "")
        tensors[renames.get(old, "") + name.removeprefix(old)] = tensor.to(torch.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
