"""Encoders as OpenVINO Model Server would feed them."""

import json
import shutil

import numpy as np
import pytest

import modelkiln
from modelkiln.formats.openvino.ovms_encoder import OvmsEncoder
from modelkiln.gates import ovms
from modelkiln_serve.catalog import discover
from modelkiln_serve.configs.repository import configured_entries
from modelkiln_serve.engines import load_encoder
from tests.support.tiny import CROSS_ENCODER, MINILM, edit_json, make_tiny_model
from tests.support.verdicts import assert_fails, gate_of, verdict

pytestmark = pytest.mark.slow


def test_healthy_encoders_pass_and_are_listed(embedding_repository, rerank_repository):
    for folder in (embedding_repository / MINILM, rerank_repository / CROSS_ENCODER):
        report = modelkiln.list_artifacts(folder / "int8")
        assert gate_of(report, "ovms").status == "passed"
        assert any("Model Server 2025." in name for name in report.artifacts[0].commands)


def test_a_bert_reranker_scores_that_servers_pairs_as_its_own(rerank_repository):
    spec, documents = discover(rerank_repository)[0], ["Paris is in France.", "", "a " * 90, "x"]
    theirs = OvmsEncoder(spec).score("Where is Paris?", documents)
    ours = load_encoder(spec).score("Where is Paris?", documents)
    assert np.ptp(ours) > 10 and theirs == pytest.approx(ours, abs=0.15)


def test_a_reranker_whose_config_names_no_special_tokens_fails(rerank_repository, tmp_path):
    folder = shutil.copytree(rerank_repository / CROSS_ENCODER / "int8", tmp_path / "ir")
    edit_json(folder / "config.json", bos_token_id=None, eos_token_id=None, sep_token_id=None)
    assert_fails(verdict(folder, "ovms", CROSS_ENCODER), "Model Server would answer wrongly")


@pytest.fixture
def decoder_embedder(tmp_path):
    """Qwen2's export asks for position_ids, and this tokenizer pads on the left."""
    folder = make_tiny_model(tmp_path / "embedder", "qwen2")
    edit_json(folder / "tokenizer_config.json", padding_side="left")
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 64, "pooling_mode": "lasttoken"}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def test_a_decoder_that_embeds_passes_and_one_that_would_not_is_left_out(
    decoder_embedder, tmp_path, monkeypatch
):
    root = tmp_path / "models"
    report = modelkiln.export(decoder_embedder, quant="int8", out=root)
    assert gate_of(report, "ovms").figures["cosine_in_batch"] > 0.99
    assert len(configured_entries(root)) == 1

    monkeypatch.setattr(ovms, "_COSINE_SLACK", -1)
    made = modelkiln.export(decoder_embedder, quant="int8", out=root).artifacts[0]
    assert "with the inputs that it builds" in made.left_out["OpenVINO Model Server"]
    assert list(made.commands) == ["modelkiln"] and not (made.path / "graph.pbtxt").exists()
    assert "Not for OpenVINO Model Server" in (made.path / "README.md").read_text()
    assert configured_entries(root) == []
    assert discover(root)[0].names == ["embedder:int8", "embedder"]
    assert modelkiln.validate(root).ok
