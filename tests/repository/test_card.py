"""The card, read by the Hub's own parser and by a Markdown renderer."""

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from modelkiln.repository.card import render_card
from modelkiln_serve.model.manifest import GateResult, Quantization, SourceRecord
from tests.support.artifacts import AWKWARD_TEXT, MEASURED_GATES, manifest_for
from tests.support.rungs import measured


def test_it_says_what_was_measured_and_how_to_run_it():
    manifest = manifest_for(gates=MEASURED_GATES, weight_bytes=105_500_000, bits_per_weight=6.171)
    card = ModelCard(render_card(manifest))
    expected = {"license": "apache-2.0", "base_model": "acme/base", "library_name": "gguf"}
    assert expected.items() <= card.data.to_dict().items()
    assert card.data.base_model_relation == "quantized"
    row = "| Q4_K_M | 105.5 MB | 6.17 | 300.0 MB for 2 | 0.0490 | - | - | - | proven on GPU.1 |"
    assert row in card.text and "It is GGUF Q4_K_M." in card.text
    for fact in ("91.0%", "Q5_0 60.0%", "| warning |", "| tokenizer | skipped |", "ollama create"):
        assert fact in card.text
    assert f"llama-server --model {manifest.entrypoint} --alias acme/bot:Q4_K_M" in card.text
    assert "--ctx-size 1024 --parallel 2" in card.text


def test_it_is_written_for_one_who_downloads():
    gates = [GateResult(gate="quality", status="passed", message="", figures={"kl": 1, "top1": 0})]
    made = Quantization(method="stock", note="the effort is `fast`.", remedy="Export it again.")
    card = render_card(manifest_for(gates=gates, quantization=made))
    assert "far from the source" in card and "the effort is fast" in card
    for unwanted in ("Export it again", "\\`", "--device", "--n-gpu-layers"):
        assert unwanted not in card


def test_it_says_what_the_tasks_lost_and_what_loss_its_maker_accepts():
    card = render_card(manifest_for(gates=measured(0.04, 0.96)))
    assert "too few" not in card
    assert "Tasks: it gets 96% of what the source gets right (95% interval: 91 to 101%" in card
    assert "tools 72% (75%)" in card and "| 5 of 6; the source 6 |" in card
    assert "accepts" not in card
    accepted = render_card(manifest_for(gates=measured(0.04, 0.6, min_recovery=0.5)))
    assert "accepts as little as 50% (gates.min_recovery)" in accepted
    vague = measured(0.04, 0.62)
    next(gate for gate in vague if gate.gate == "tasks").figures["recovery_interval"] = [0.3, 1.3]
    assert "too few to show a loss" in render_card(manifest_for(gates=vague))
    assert "the source can do none" in render_card(manifest_for(gates=measured(0.04, None)))


@pytest.mark.parametrize("under_load", [True, False])
def test_a_speed_that_was_taken_under_load_says_so(under_load):
    figures = {"tokens_per_second": 2.1, "speed_device": "CPU", "threads": 2}
    figures["under_load"] = under_load
    gates = [GateResult(gate="smoke", status="passed", message="", figures=figures)]
    assert ("under load" in render_card(manifest_for(gates=gates))) == under_load


def test_an_encoder_is_not_called_a_text_generator():
    gates = [GateResult(gate="quality", status="passed", message="", figures={"cosine": 0.99})]
    card = ModelCard(render_card(manifest_for("int8", task="embeddings", gates=gates)))
    assert card.data.pipeline_tag == "feature-extraction"
    assert "| Least cosine |" in card.text and "| 0.9900 |" in card.text and "KL" not in card.text


def test_a_deferred_artifact_claims_nothing():
    gates = [GateResult(gate=name, status="deferred", message="") for name in ("quality", "smoke")]
    card = render_card(manifest_for("int4", device="NPU", gates=gates))
    assert "Not proven yet" in card and "| - | not proven yet |" in card
    assert "has answered" not in card and "Model Server 2025.2" in card


@pytest.mark.parametrize("model", [None, "/home/me/bot", "./bot", "C:\\bot", "~/bot", "a/b/c"])
def test_a_local_path_is_no_base_model(model):
    card = render_card(manifest_for(source=SourceRecord(model=model)))
    assert "base_model" not in card and (model is None or model not in card)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"license": "unknown"}),
        ({"license": "MIT"}, {"license": "mit"}),
        ({"license": "Our Terms: v2"}, {"license": "other", "license_name": "our-terms-v2"}),
        (
            {"license": "other", "license_name": "qwen", "license_link": "LICENSE"},
            {"license": "other", "license_name": "qwen", "license_link": "LICENSE"},
        ),
        ({"license": "other", "license_link": "/home/me/terms"}, {"license": "other"}),
    ],
)
def test_the_licence_is_in_the_form_that_the_hub_takes(given, expected):
    keys = ModelCard(render_card(manifest_for(source=SourceRecord(**given)))).data.to_dict()
    assert {key: keys[key] for key in keys if key.startswith("license")} == expected


def test_users_text_stays_text():
    def tokens(words):
        gates = [GateResult(gate="smoke", status="passed", message=words, warnings=[words])]
        source = SourceRecord(license=words, license_name=words)
        manifest = manifest_for(gates=gates, source=source, quant=words, tools={words: words})
        blocks = MarkdownIt("js-default", {"html": True}).parse(
            ModelCard(render_card(manifest)).text
        )
        return [token for block in blocks for token in block.children or [block]]

    awkward = tokens(AWKWARD_TEXT)
    assert [token.type for token in awkward] == [token.type for token in tokens("plain")]
    assert " ".join(AWKWARD_TEXT.split()) in [token.content for token in awkward]
