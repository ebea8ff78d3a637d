"""Faults planted in a real IR, which `validate` sees as another tool's."""

import os
import re

import numpy as np
import openvino
import pytest
from openvino._offline_transformations import paged_attention_transformation

import modelkiln
from modelkiln.formats.openvino.ir import read_graph
from tests.support.tiny import edit_json, edit_weights, make_tiny_model
from tests.support.verdicts import assert_fails, statuses, verdict

XML, BIN = "openvino_model.xml", "openvino_model.bin"


def constant(folder, pattern):
    return next(c for c in read_graph(folder / XML).constants if re.search(pattern, c.name))


def overwrite(folder, offset, data):
    with (folder / BIN).open("r+b") as file:
        file.seek(offset)
        file.write(data)


def edit_xml(folder, old, new, name=XML):
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))


def test_an_untouched_folder_passes(bare_ir, tiny_source):
    results = statuses(modelkiln.validate(bare_ir, source=tiny_source))
    assert results.pop("config") == "skipped"
    assert set(results.values()) == {"passed"}


@pytest.mark.parametrize("part", ["tokenizer", "detokenizer", "model"])
@pytest.mark.parametrize("suffix", ["xml", "bin"])
def test_a_missing_or_cut_file_is_named(part, suffix, bare_ir):
    file = bare_ir / f"openvino_{part}.{suffix}"
    os.truncate(file, file.stat().st_size // 2)
    assert_fails(verdict(bare_ir, "layout"), f"{file.name} is cut short")
    file.unlink()
    assert_fails(verdict(bare_ir, "layout"), f"{file.name} is missing")


def test_a_shape_that_claims_a_huge_size(bare_ir):
    edit_xml(bare_ir, 'shape="49152, 64"', 'shape="49152000000, 64"')
    assert_fails(verdict(bare_ir, "layout"), "claims the shape [49152000000, 64]")


def test_a_stateless_ir_without_fused_attention(bare_ir):
    model = openvino.Core().read_model((bare_ir / XML).read_bytes(), (bare_ir / BIN).read_bytes())
    paged_attention_transformation(model)
    openvino.save_model(model, bare_ir / XML, compress_to_fp16=False)
    assert_fails(verdict(bare_ir, "layout"), "stateless", "no fused attention", "cannot be batched")


def test_int8_labelled_int4(bare_ir):
    renamed = bare_ir.rename(bare_ir.with_name("tiny-int4-ov"))
    assert_fails(verdict(renamed, "tensors"), "labelled int4", "100% 8-bit")


def test_infinity_in_a_scale(bare_ir):
    scale = constant(bare_ir, r"layers\.1\.mlp\.up_proj.*/scale")
    overwrite(bare_ir, scale.offset + 6, np.float16("inf").tobytes())
    assert_fails(verdict(bare_ir, "tensors"), "infinity", "model.layers.1.mlp.up_proj.weight")


def test_a_weight_that_reaches_no_output(bare_ir):
    layer = (
        '<layer id="99999" name="self.model.layers.1.mlp.up_proj.bias" type="Const" '
        'version="opset1"><data element_type="f32" shape="8" offset="0" size="32"/>'
        '<output><port id="0" precision="FP32"><dim>8</dim></port></output></layer>'
    )
    edit_xml(bare_ir, "</layers>", layer + "</layers>")
    assert_fails(verdict(bare_ir, "tensors"), "unconsumed", "model.layers.1.mlp.up_proj.bias")


@pytest.mark.parametrize(
    ("source", "phrases"),
    [
        ({"num_hidden_layers": 3}, ["lacks", "model.layers.2."]),
        ({"num_hidden_layers": 1}, ["accounts for", "model.layers.1."]),
        ({"intermediate_size": 192}, ["has shape [128, 64], not [192, 64]"]),
        ({"mlp_bias": True}, ["lacks", "up_proj.bias"]),
        ({"rope_theta": 500000.0}, ["RoPE", "base 500000"]),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, ["RoPE", "linear"]),
    ],
)
def test_an_ir_that_differs_from_its_source(source, phrases, bare_ir, tmp_path):
    other = make_tiny_model(tmp_path / "other", **source)
    assert_fails(verdict(bare_ir, "tensors", other), *phrases)


def test_a_layer_count_that_disagrees(bare_ir):
    edit_json(bare_ir / "config.json", num_hidden_layers=3)
    assert_fails(verdict(bare_ir, "tensors"), "3 layers", "has 2")


def test_a_changed_template(bare_ir, tiny_source):
    edit_xml(bare_ir, "<|im_start|>assistant", "<|im_start|>bot", "chat_template.jinja")
    assert_fails(verdict(bare_ir, "tokenizer", tiny_source), "renders as", "<|im_start|>bot")


def test_a_doubled_bos_in_the_template(bare_ir, tiny_source):
    template = bare_ir / "chat_template.jinja"
    template.write_text("{{ bos_token }}" + template.read_text())
    assert_fails(verdict(bare_ir, "tokenizer", tiny_source), "<|im_start|><|im_start|>")


def test_two_matrices_swapped(bare_ir, tiny_source):
    first, second = (constant(bare_ir, rf"layers\.{n}\.mlp\.up_proj[^/]*$") for n in (0, 1))
    data = (bare_ir / BIN).read_bytes()
    overwrite(bare_ir, first.offset, data[second.offset :][: second.size])
    overwrite(bare_ir, second.offset, data[first.offset :][: first.size])
    assert verdict(bare_ir, "tensors", tiny_source).status == "passed"
    assert_fails(verdict(bare_ir, "quality", tiny_source), "wrong place", "KL from the source")


@pytest.mark.slow
def test_the_weights_of_another_fine_tune(bare_ir, source_copy):
    edit_weights(source_copy, lambda tensors: tensors["model.norm.weight"].mul_(1.5))
    assert_fails(verdict(bare_ir, "quality", source_copy), "over the limit of 0.05")
