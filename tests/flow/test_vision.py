"""Vision models: SmolVLM for truth, and tiny ones for the rest."""

import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

import modelkiln
from modelkiln_serve.model.manifest import read_manifest
from tests.support.gguf_files import gguf_parts
from tests.support.logits import window_logits
from tests.support.tiny import SMOLVLM
from tests.support.tiny_vision import make_tiny_gemma4, make_tiny_qwen35, make_tiny_qwen_vl
from tests.support.verdicts import (
    NO_BEHAVIOUR,
    assert_fails,
    converted,
    gate_of,
    outcome,
    statuses,
    verdict,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "fixture", ["llava_repository", "qwen_vl_repository", "smolvlm_repository"]
)
def test_every_gate_passes_and_the_image_counts(fixture, request):
    report = modelkiln.list_artifacts(request.getfixturevalue(fixture))
    skipped = {"tasks"} if fixture == "smolvlm_repository" else set()
    for index in range(len(report.artifacts)):
        assert {
            gate for gate, state in statuses(report, index).items() if state != "passed"
        } == skipped
        assert gate_of(report, "smoke", index).figures["image_tokens"] >= 16


def test_smolvlm_sees_the_colours(smolvlm_repository):
    *_, oval, bar = gate_of(modelkiln.list_artifacts(smolvlm_repository), "smoke").figures[
        "samples"
    ]
    assert "red" in oval["reply"].lower()
    assert "red" not in bar["reply"].lower()
    presets = (smolvlm_repository / "llama-server.ini").read_text()
    assert f"mmproj = {SMOLVLM}/Q8_0/mmproj-" in presets


def test_a_model_that_genai_cannot_run_is_refused():
    with pytest.raises(modelkiln.InputError, match=r"cannot serve.*gguf can take it"):
        modelkiln.plan(SMOLVLM)


@pytest.fixture
def bare_files(qwen_vl_repository, tmp_path):
    files = sorted((qwen_vl_repository / "qwen-vl" / "Q8_0").glob("*.gguf"))
    return [shutil.copyfile(file, tmp_path / file.name) for file in files]


def test_a_missing_projector(bare_files, smolvlm_repository, tmp_path):
    projector, model = bare_files
    projector.unlink()
    assert_fails(verdict(model, "layout"), "no mmproj")
    # SmolVLM's decoder is a plain Llama, so only its source tells that it should see.
    model.unlink()
    model.symlink_to(next((smolvlm_repository / SMOLVLM / "Q8_0").glob("Smol*.gguf")))
    assert_fails(verdict(model, "tensors", SMOLVLM), "no projector")


def test_a_projector_that_lacks_tensors(bare_files, qwen_vl_source):
    projector, model = bare_files
    parts = gguf_parts(projector)
    parts.tensors = {name: t for name, t in parts.tensors.items() if name.startswith("mm.")}
    parts.write(projector)
    assert_fails(verdict(model, "tensors", qwen_vl_source), "vision tower and projector have")
    parts.tensors = {}
    parts.write(projector)
    assert_fails(verdict(model, "layout"), "holds no tensors")


def test_a_projector_that_ignores_the_image_fails_smoke(bare_files):
    projector, model = bare_files
    parts = gguf_parts(projector)
    for name, (data, _) in parts.tensors.items():
        # The biases stay, so every image becomes the same embeddings.
        if name.startswith("mm.") and name.endswith(".weight"):
            data[...] = 0
    parts.write(projector)
    assert_fails(gate_of(outcome(modelkiln.smoke, model), "smoke"), "does not change the output")


def test_an_ir_without_its_vision_graph(llava_repository, tmp_path):
    folder = shutil.copytree(llava_repository / "llava" / "int8", tmp_path / "ir")
    for file in [*folder.glob("openvino_vision*"), folder / "modelkiln.json"]:
        file.unlink()
    assert_fails(verdict(folder, "layout"), "openvino_vision_embeddings_model.xml is missing")


@pytest.mark.parametrize("quant", ["Q8_0", "int8"])
@pytest.mark.parametrize("make", [make_tiny_qwen35, make_tiny_gemma4])
def test_this_years_vision_models(make, quant, tmp_path):
    source = make(tmp_path / "tiny")
    report = modelkiln.export(source, quant=quant, out=tmp_path / "models", settings=NO_BEHAVIOUR)
    assert gate_of(report, "smoke").figures["image_tokens"] >= 4
    hears = any("also hears" in warning for warning in gate_of(report, "source").warnings)
    assert hears == (make is make_tiny_gemma4)


@pytest.mark.parametrize("make", [make_tiny_qwen_vl, make_tiny_qwen35, make_tiny_gemma4])
def test_the_decoder_alone_gives_the_whole_models_logits(make, tmp_path):
    source, ids = make(tmp_path / "tiny"), torch.arange(100, 140)[None]
    wanted = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)(ids).logits
    report = converted(source, "F16", **{"source.text_only": True})
    assert "only the decoder" in gate_of(report, "source").message
    (model,) = report.artifacts[0].path.glob("*.gguf")
    (given,) = window_logits(model, ids.tolist())
    assert torch.dist(torch.from_numpy(given), wanted[0]) < 0.02 * wanted.norm()


@pytest.mark.parametrize("format", ["gguf", "openvino"])
def test_the_decoder_is_calibrated_within_a_budget_for_all_files(format, qwen_vl_source, tmp_path):
    target = {"format": format, "quant": "auto", "max_size": "7MB", "calibration": {"tokens": 1024}}
    settings = NO_BEHAVIOUR | {"targets": [target]}
    report = modelkiln.export(qwen_vl_source, out=tmp_path, settings=settings, defer_smoke=True)
    manifest = read_manifest(report.artifacts[0].path)
    assert manifest.weight_bytes <= 7_000_000
    assert manifest.quantization.method == "solver"
