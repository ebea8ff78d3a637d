"""One routine over a tiny model of each family: every gate, and its logits beside transformers'."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import modelkiln
from modelkiln.formats.gguf import logits as gguf_logits
from modelkiln.formats.openvino import logits as openvino_logits
from modelkiln.source.prompts import quality_texts
from tests.support.gguf_files import gguf_parts
from tests.support.tiny import TOKENIZER_FILES, make_tiny_model
from tests.support.verdicts import assert_fails, statuses, verdict

pytestmark = pytest.mark.slow

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {"head_dim": 32, "vocab_size": 640, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
WINDOWED = GEMMA | {"query_pre_attn_scalar": 32, "sliding_window": 32}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "granite": {"attention_bias": True, "mlp_bias": True, "attention_multiplier": 0.2},
    "gemma": GEMMA,
    "gemma2": WINDOWED,
    "gemma3_text": WINDOWED | {"num_hidden_layers": 6},
    "qwen2": {},
    "qwen3": {"head_dim": 64},
    "mistral": {"tie_word_embeddings": False, "sliding_window": None},
    "phi3": {"tie_word_embeddings": False, "original_max_position_embeddings": 512},
    "mixtral": {"tie_word_embeddings": False, "num_local_experts": 4},
}
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def give_sentencepiece_tokenizer(folder):
    import sentencepiece
    from transformers import AutoTokenizer

    for name in TOKENIZER_FILES:
        (folder / name).unlink()
    markers = ["<start_of_turn>", "<end_of_turn>", "<mask>"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(
                line for _, text in quality_texts(None) for line in text.split("\n")
            ),
            model_writer=file,
            vocab_size=GEMMA["vocab_size"],
            model_type="bpe",
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            control_symbols=markers,
            **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>"},
            **{"bos_piece": "<bos>", "minloglevel": 2},
        )
    config = {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True}
    config |= {"additional_special_tokens": markers[:2], "chat_template": GEMMA_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "saved")
    shutil.copy(folder / "saved" / "tokenizer.json", folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_both_formats(family, tmp_path):
    # llama.cpp expects Phi-3's own special tokens of any model with "phi3" in its name.
    source = make_tiny_model(tmp_path / "tiny", family, **FAMILIES[family])
    if family.startswith("gemma"):
        give_sentencepiece_tokenizer(source)
    targets = [{"quant": "F16"}, {"quant": "int8"}]
    report = modelkiln.export(source, out=tmp_path / "models", settings={"targets": targets})
    assert {status for n in (0, 1) for status in statuses(report, n).values()} == {"passed"}
    gguf, ir = next(report.artifacts[0].path.glob("*.gguf")), report.artifacts[1].path
    tools = json.loads((ir / "modelkiln.json").read_text())["tools"]
    assert (tools["transformers"] == "5.0.0") == family.startswith("gemma")

    window = np.random.default_rng(0).integers(10, 600, 160).tolist()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = model(torch.tensor([window])).logits[0].detach().numpy()
    for runtime, path, tolerance in ((gguf_logits, gguf, 0.01), (openvino_logits, ir, 0.06)):
        (given,) = runtime.window_logits(path, "CPU", [window])
        errors = np.linalg.norm(given - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # A rounding can send a token to another expert.
        assert np.quantile(errors, 0.75 if family == "mixtral" else 0.9) < tolerance

    if family == "llama":
        parts = gguf_parts(gguf)
        del parts.tensors["rope_freqs.weight"]
        result = verdict(parts.write(tmp_path / "unscaled.gguf"), "tensors", source)
        assert_fails(result, "RoPE scaling (llama3", "is lost")


@pytest.mark.parametrize("quant", ["Q8_0", "int8"])
def test_an_untrained_model_needs_no_switches(quant, tiny_source, tmp_path):
    """Its norms are all ones and its biases zeros, which a graph folds away."""
    from transformers import AutoConfig

    source = shutil.copytree(tiny_source, tmp_path / "untrained")
    config = AutoConfig.from_pretrained(source, attention_bias=True, mlp_bias=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(source)
    assert modelkiln.export(source, quant=quant, out=tmp_path / "models").ok


@pytest.mark.parametrize(("quant", "skip"), [("Q8_0", ["behaviour"]), ("int8", [])])
def test_a_real_base_model_serves_completions(quant, skip, tmp_path):
    report = modelkiln.export(
        "distilbert/distilgpt2", quant=quant, out=tmp_path, settings={"gates.skip": skip}
    )
    sample = report.artifacts[0].gates[-1].figures["samples"][0]
    assert " the " in sample["reply"]
