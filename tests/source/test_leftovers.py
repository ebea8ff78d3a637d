"""What trainers and libraries leave in a checkpoint is corrected, and each correction is told."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer

import modelkiln
from modelkiln.source.saved_settings import correct_settings
from modelkiln_serve.model.manifest import read_manifest
from modelkiln_serve.model.task import detect_task
from tests.support.tiny import MINILM, SMOL, edit_json, edit_weights, make_tiny_model
from tests.support.verdicts import cli_json, converted, gate_of, normalised


def rename_tensors(folder, rename):
    def change(tensors):
        renamed = {rename(name): tensors.pop(name) for name in list(tensors)}
        tensors.update(renamed)

    edit_weights(folder, change)


@pytest.mark.slow
def test_a_trainers_leftovers_are_corrected_and_told(source_copy):
    rename_tensors(source_copy, "_orig_mod.{}".format)
    edit_json(source_copy / "generation_config.json", pad_token_id=-1)
    edit_json(
        source_copy / "config.json",
        pad_token_id=-1,
        architectures=["FSDPLlamaForCausalLM"],
        quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True},
    )
    changes = " ".join(gate_of(converted(source_copy), "source").figures["changes"])
    for cause in ("_orig_mod.", "pad_token_id -1", "FSDPLlama", "quantization_config is dropped"):
        assert cause in changes


@pytest.mark.parametrize(
    "wrap",
    [
        "module.{}".format,
        "base_model.model.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
    ids=["DDP", "PEFT", "activation checkpointing"],
)
def test_wrappers_are_taken_out_of_the_tensors_names(wrap, source_copy, tiny_source):
    rename_tensors(source_copy, wrap)
    with normalised(source_copy) as wrapped, normalised(tiny_source) as clean:
        assert {t.name for t in wrapped.tensors} == {t.name for t in clean.tensors}
        assert any("tensors' names" in change for change in wrapped.normalised.changes)


def test_yarn_gives_the_context_that_it_promises(tmp_path):
    source = make_tiny_model(tmp_path / "tiny", "qwen2")
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(source / "config.json", rope_parameters=None, rope_theta=1e4, rope_scaling=scaling)
    assert modelkiln.plan(source, format="gguf", settings={"serve.context": 2048}).ok
    with pytest.raises(modelkiln.InputError, match="trained for 2048"):
        modelkiln.plan(source, format="gguf", settings={"serve.context": 2049})


def test_a_nested_decoders_settings_are_corrected_too(tmp_path):
    rope = {"full_attention": {"rope_type": "yarn", "factor": 2}}
    text = {"pad_token_id": -1, "max_position_embeddings": 512, "rope_parameters": rope}
    (file := tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert len(correct_settings(tmp_path)) == 2
    text = json.loads(file.read_text())["text_config"]
    assert (text["pad_token_id"], text["max_position_embeddings"]) == (None, 1024)


def test_the_length_that_sentence_transformers_saves_is_read(tmp_path):
    model = SentenceTransformer(MINILM, device="cpu")
    model.max_seq_length = 100
    model.save(str(tmp_path), create_model_card=False)
    assert detect_task(tmp_path).max_input == 100


@pytest.mark.slow
def test_generation_settings_are_honoured_or_named(source_copy):
    settings = {"do_sample": False, "temperature": 0.7, "suppress_tokens": [7], "num_beams": 1}
    edit_json(source_copy / "generation_config.json", forced_bos_token_id=0, **settings)
    report = converted(source_copy)
    (warning,) = gate_of(report, "source").warnings
    assert "sets suppress_tokens, forced_bos_token_id, which" in warning
    assert read_manifest(report.artifacts[0].path).serving.sampling["temperature"] == 0


def test_a_model_that_was_read_once_is_found_offline(tmp_path, monkeypatch):
    cached = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])
    commit = cached.rpartition("/")[2]
    shutil.copytree(cached, tmp_path / f"models--{SMOL.replace('/', '--')}" / "snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert cli_json("plan", SMOL, "--format", "gguf")[0] == 0
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code, report = cli_json("plan", SMOL, "--format", "gguf")
    assert code == 0, json.dumps(report)
