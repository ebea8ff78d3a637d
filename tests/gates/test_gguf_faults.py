"""Faults planted in a real GGUF, which `validate` sees as another tool's."""

import os
import struct

import gguf
import numpy as np
import pytest

import modelkiln
from tests.support.verdicts import assert_fails, gate_of, outcome, statuses, verdict

BOOL, STRING = gguf.GGUFValueType.BOOL, gguf.GGUFValueType.STRING


@pytest.mark.parametrize("with_source", [True, False])
def test_an_untouched_file_passes(with_source, planted, tiny_source):
    report = modelkiln.validate(planted(), source=tiny_source if with_source else None)
    expected = "passed" if with_source else "skipped"
    assert statuses(report) | {"source": expected} == {
        "source": expected,
        "layout": "passed",
        "tensors": "passed",
        "tokenizer": "passed",
        "config": "skipped",
        "fit": "passed",
        "quality": expected,
    }


def test_tensors_that_the_runtime_leaves_unconsumed_are_named(parts, planted):
    for block in range(2):
        for name in ("ffn_norm", "attn_norm"):
            parts.add_floats(f"blk.{block}.{name}.bias", 64)
    result = verdict(planted(), "tensors")
    assert_fails(result, "4 tensors unconsumed", "blk.1.ffn_norm.bias", "expected 24, got 20")


def test_surplus_tensors_that_the_runtime_would_take_are_named(parts, planted, tiny_source):
    parts.add_floats("blk.0.ffn_down.bias", 64)
    assert_fails(verdict(planted(), "tensors", tiny_source), "accounts for", "blk.0.ffn_down.bias")


def test_a_missing_tensor_is_named(parts, planted, tiny_source):
    del parts.tensors["blk.1.ffn_up.weight"]
    path = planted()
    assert_fails(verdict(path, "tensors"), "blk.1.ffn_up.weight")
    assert_fails(verdict(path, "tensors", tiny_source), "model.layers.1.mlp.up_proj.weight")


def test_a_reshaped_tensor_is_named(parts, planted, tiny_source):
    tensor = parts.tensors["blk.0.attn_q.weight"]
    tensor[0] = tensor[0].reshape(32, -1)
    result = verdict(planted(), "tensors", tiny_source)
    assert_fails(result, "blk.0.attn_q.weight has shape [32, 128], not [64, 64]")


def test_a_block_count_that_disagrees(parts, planted):
    parts.set("llama.block_count", 1)
    assert_fails(verdict(planted(), "tensors"), "block_count is 1", "blk.1.")


def test_a_truncated_file(planted):
    path = planted()
    os.truncate(path, path.stat().st_size - 1000)
    report = outcome(modelkiln.validate, path)
    assert_fails(gate_of(report, "layout"), "planted.gguf is cut short")
    assert gate_of(report, "tensors").status == "skipped"


def test_a_split_file_passes_until_a_part_is_missing(planted, tmp_path):
    planted(split_max_tensors=8)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert verdict(first, "tensors").status == "passed"
    second.unlink()
    assert_fails(verdict(first, "layout"), f"{second.name} is missing")


@pytest.mark.parametrize("offset", [8, 16, 24])
def test_a_header_that_claims_huge_sizes(offset, planted):
    path = planted()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<Q", 2**62))
    assert_fails(verdict(path, "layout"), f"claims {2**62}")


def test_a_wrong_label(parts, planted):
    parts.set("general.file_type", int(gguf.LlamaFileType.MOSTLY_Q4_K_M))
    assert_fails(verdict(planted(), "tensors"), "labelled Q4_K_M", "100% Q8_0")


def test_a_fallback_reports_its_real_types(smol_repository):
    report = modelkiln.list_artifacts(smol_repository)
    result = gate_of(report, "tensors", [a.variant for a in report.artifacts].index("Q4_K_M"))
    assert result.status == "passed"
    assert "Q5_0" in result.warnings[0]
    assert result.figures["bits_per_weight"] > 5.5
    assert result.figures["types"]["Q5_0"] > 0.5


def test_infinity_in_a_block_scale(parts, planted):
    parts.tensors["blk.1.attn_v.weight"][0][7, :2] = np.array([np.inf], np.float16).view(np.uint8)
    assert_fails(verdict(planted(), "tensors"), "infinity", "blk.1.attn_v.weight")


def test_a_changed_rope_base(parts, planted, tiny_source):
    parts.set("llama.rope.freq_base", 500000.0)
    assert_fails(verdict(planted(), "tensors", tiny_source), "RoPE base is 500000")


def test_a_bos_that_the_source_does_not_add(parts, planted, tiny_source):
    parts.set("tokenizer.ggml.add_bos_token", True, BOOL)
    result = verdict(planted(), "tokenizer", tiny_source)
    assert_fails(result, "BOS doubled or dropped", "The kiln", "[504, ", "[1, 504, ")


def test_turn_markers_typed_as_ordinary_text(parts, planted, tiny_source):
    parts.value("tokenizer.ggml.token_type")[1] = int(gguf.TokenType.NORMAL)
    result = verdict(planted(), "tokenizer", tiny_source)
    assert_fails(result, "<|im_start|>", "is [1, ", "in the source", "in the artifact")


def test_merges_lost(parts, planted, tiny_source):
    del parts.value("tokenizer.ggml.merges")[2000:]
    assert_fails(verdict(planted(), "tokenizer", tiny_source), "token ids differ", "The kiln")


def without_merges(parts, start):
    """Drops the merges of tokens that start so, in the spelling of a byte-level vocabulary."""
    merges = parts.value("tokenizer.ggml.merges")
    merges[:] = [merge for merge in merges if not merge.replace(" ", "").startswith(start)]


def test_plain_text_that_the_source_knows_must_get_its_ids(parts, planted, tiny_source):
    without_merges(parts, ("čĊ", "Ċĉ", "Ø"))
    assert_fails(verdict(planted(), "tokenizer", tiny_source), "knows (tabs, CRLF, Arabic)")


def test_a_script_that_the_source_spells_in_bytes_fails_only_in_your_own_text(
    parts, planted, tiny_source, tmp_path
):
    without_merges(parts, "à®")
    path, text = planted(), tmp_path / "own.txt"
    text.write_text("Our shop opens at nine.")
    result = verdict(path, "tokenizer", tiny_source, {"gates.text": str(text)})
    assert result.status == "passed" and "rare text" in result.warnings[0]
    text.write_text("Our shop opens at nine. " * 20 + "வணக்கம்", encoding="utf-8")
    assert_fails(verdict(path, "tokenizer", tiny_source, {"gates.text": str(text)}), "own text")


@pytest.mark.slow
def test_the_template_lost(parts, planted, tiny_source):
    del parts.metadata["tokenizer.chat_template"]
    path = planted()
    assert_fails(verdict(path, "tokenizer", tiny_source), "template is lost")
    assert "completions only" in verdict(path, "tokenizer").warnings[0]
    assert_fails(verdict(path, "tokenizer", settings={"gates.strict": True}), "gates.strict")


def test_a_template_that_cannot_be_rendered(parts, planted):
    parts.set("tokenizer.chat_template", "{{ messages | no_such_filter }}")
    assert_fails(verdict(planted(), "tokenizer"), "cannot render")


def test_a_template_whose_turns_never_stop(parts, planted):
    template = parts.value("tokenizer.chat_template").replace("<|im_end|>", "<repo_name>")
    parts.set("tokenizer.chat_template", template)
    assert_fails(verdict(planted(), "tokenizer"), "would run on")


def test_an_ordinary_token_as_a_stop(parts, planted, tiny_source):
    parts.set("tokenizer.ggml.eos_token_id", parts.value("tokenizer.ggml.tokens").index("."))
    assert_fails(verdict(planted(), "tokenizer", tiny_source), "stops on the ordinary token")


def test_two_layers_swapped(parts, planted, tiny_source):
    for name in [name for name in parts.tensors if name.startswith("blk.0.")]:
        other = name.replace(".0.", ".1.")
        parts.tensors[name], parts.tensors[other] = parts.tensors[other], parts.tensors[name]
    path = planted()
    assert verdict(path, "tensors", tiny_source).status == "passed"
    assert_fails(verdict(path, "quality", tiny_source), "wrong place", "KL from the source")


def test_rows_in_the_wrong_order(parts, planted, tiny_source):
    tensor = parts.tensors["blk.0.attn_q.weight"][0]
    tensor[1:] = tensor[:0:-1].copy()
    assert_fails(verdict(planted(), "quality", tiny_source), "over the limit of 0.05")


@pytest.mark.parametrize(
    ("key", "value"), [("max_kl", 1e-7), ("min_top1", 1.0), ("max_perplexity_ratio", 0.5)]
)
@pytest.mark.slow
def test_the_recipe_sets_the_quality_limits(key, value, tiny_gguf, tiny_source):
    assert_fails(verdict(tiny_gguf, "quality", tiny_source, {f"gates.{key}": value}), key)


def test_quality_scores_the_users_own_text(tiny_gguf, tiny_source, tmp_path):
    text = tmp_path / "own.txt"
    text.write_bytes(b"\xef\xbb\xbf" + b"Our support line opens at nine.\r\n" * 20)
    result = verdict(tiny_gguf, "quality", tiny_source, {"gates.text": str(text)})
    assert result.status == "passed"
    assert list(result.figures["by_kind"]) == ["text"]
    text.write_text("Too short.")
    with pytest.raises(modelkiln.InputError, match="needs at least"):
        verdict(tiny_gguf, "quality", tiny_source, {"gates.text": str(text)})


def test_a_vocabulary_that_names_no_pre_tokenizer_gets_a_warning(parts, planted):
    assert not verdict(planted(), "tokenizer").warnings
    del parts.metadata["tokenizer.ggml.pre"]
    assert "names no pre-tokenizer" in verdict(planted(), "tokenizer").warnings[0]
