"""Encoders as OpenVINO Model Server would feed them."""

import shutil

import numpy as np
import pytest

import modelkiln
from modelkiln.formats.openvino.ovms_encoder import OvmsEncoder
from modelkiln_serve.catalog import discover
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
    """As another tool exports it, with a graph beside it."""
    ours = shutil.ignore_patterns("modelkiln*")
    folder = shutil.copytree(
        rerank_repository / CROSS_ENCODER / "int8", tmp_path / "ir", ignore=ours
    )
    edit_json(folder / "config.json", bos_token_id=None, eos_token_id=None, sep_token_id=None)
    assert_fails(verdict(folder, "ovms", CROSS_ENCODER), "Model Server would answer wrongly")


def test_an_input_that_it_never_gives_is_named(tiny_repository):
    with pytest.raises(modelkiln.GateError, match="no position_ids"):
        OvmsEncoder(discover(tiny_repository / "tiny" / "int8")[0]).embed(["Rain."])


def test_a_decoder_that_reranks_passes_and_one_that_would_not_is_left_out(tmp_path):
    from transformers import AutoModelForSequenceClassification

    source, root = make_tiny_model(tmp_path / "ranker", "qwen2"), tmp_path / "models"
    model = AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
    model.save_pretrained(source)
    # test_sentence_models.py serves models that are left out.
    settings = {"gates.skip": ["tensors", "tokenizer"]}
    options = {"quant": "int8", "out": root, "settings": settings, "defer_smoke": True}
    report = modelkiln.export(source, **options)
    assert gate_of(report, "ovms").status == "passed"
    assert (report.artifacts[0].path / "graph.pbtxt").exists()

    # Its tokenizer now puts the document first, and that server always starts with the query.
    first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
    layout = {"single": [first], "pair": [second, first], "special_tokens": {}}
    edit_json(source / "tokenizer.json", post_processor={"type": "TemplateProcessing"} | layout)
    report = modelkiln.export(source, **options)
    made = report.artifacts[0]
    assert "with the inputs that it builds" in made.left_out["OpenVINO Model Server"]
    assert "only the bundled server" in gate_of(report, "config").message
    assert not (made.path / "graph.pbtxt").exists()
    assert "Not for OpenVINO Model Server" in (made.path / "README.md").read_text()
    assert modelkiln.validate(root, settings=settings).ok
