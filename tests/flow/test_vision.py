"""Vision models: SmolVLM for truth, and tiny ones for the rest."""

import shutil

import pytest

import modelkiln
from tests.support.gguf_files import gguf_parts
from tests.support.tiny import SMOLVLM
from tests.support.verdicts import assert_fails, gate_of, outcome, statuses, verdict

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "fixture", ["llava_repository", "qwen_vl_repository", "smolvlm_repository"]
)
def test_every_gate_passes_and_the_image_counts(fixture, request):
    report = modelkiln.list_artifacts(request.getfixturevalue(fixture))
    for index in range(len(report.artifacts)):
        assert set(statuses(report, index).values()) == {"passed"}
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
