"""A conversion is exact, or it is refused before any quantizing, with the setting that it lost."""

import llama_cpp
import numpy as np
import psutil
import pytest

import modelkiln
from modelkiln.common.findings import Findings
from modelkiln.flow.plan import Plan
from modelkiln.gates.conversion import EXACT_KL, ConversionFigures, judge
from modelkiln.recipe.keys import GateOptions
from modelkiln.source.outputs import ScoredWindow
from modelkiln_serve.engines.llamacpp.loading import load_model
from tests.support.families import make_family
from tests.support.settings import changes_of, conversion_of
from tests.support.tiny import edit_json, make_tiny_model
from tests.support.verdicts import Recorder, assert_fails, converted, gate_of, outcome


def changed_model(tmp_path, family, name):
    return make_family(tmp_path / "tiny", family, **changes_of(family)[name])


def judged(by_depth, rounding_kl=None, **options):
    figures, findings = ConversionFigures("CPU", by_depth, 2, 2, None, rounding_kl), Findings()
    judge(figures, GateOptions(**options), findings)
    return findings


def test_a_healthy_model_passes_in_both_formats(tiny_repository):
    for artifact in modelkiln.list_artifacts(tiny_repository).artifacts:
        result = next(gate for gate in artifact.gates if gate.gate == "conversion")
        assert result.status == "passed"
        assert result.figures["kl"] < result.figures["max_conversion_kl"] < 0.01
        assert list(result.figures["by_depth"]) == ["0 to 256", "256 to 512"]


def test_a_lost_setting_is_named_before_anything_is_quantized(tmp_path):
    source = make_tiny_model(tmp_path / "tiny", hidden_act="gelu")
    options = {"quant": "Q4_0", "out": tmp_path / "models", "progress": (progress := Recorder())}
    report = outcome(modelkiln.export, source, **options)
    result = gate_of(report, "conversion")
    assert_fails(result, "before any quantizing", 'hidden_act ("gelu")', "gates.max_conversion_kl")
    assert result.figures["lost_settings"] == ['hidden_act ("gelu")']
    assert progress.stages.isdisjoint({"Quantizing", "Solving", "Gate"})
    assert not report.artifacts[0].path

    accepted = converted(source, **{"gates.max_conversion_kl": 2 * result.figures["kl"]})
    assert gate_of(accepted, "conversion").status == "passed"


def test_the_limit_follows_rounding_and_a_deep_fault_is_not_averaged_away():
    assert not judged({"0 to 256": EXACT_KL}).problems
    assert not judged({"0 to 256": 0.02}, rounding_kl=0.01).problems
    assert judged({"0 to 256": 0.02}, rounding_kl=0.01, max_conversion_kl=0.015).problems
    (problem,) = judged({"0 to 256": 0, "256 to 512": 0, "512 to 1024": 0.004}, 0.0001).problems
    assert "at tokens 512 to 1024" in problem
    assert "serve.context 512" in problem


def test_ranges_have_enough_places_and_can_leave_out_a_few_rerouted_ones():
    rows, even = np.arange(8, 520, 4), np.log(np.full((128, 2), 0.25, np.float32))
    window = ScoredWindow([1] * 520, rows, np.zeros((128, 2), np.int32), even)
    assert window.kl_by_depth(even) == {"0 to 256": 0, "256 to 520": 0}
    assert list(window.up_to(40).kl_by_depth(even[:8])) == ["0 to 40"]
    rerouted = even - (rows % 64 == 0)[:, None]
    assert min(window.kl_by_depth(rerouted).values()) > EXACT_KL
    assert max(window.kl_by_depth(rerouted, trim=1 / 8).values()) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"), [("llama", "attention_factor"), ("qwen2_moe", "tie_word_embeddings")]
)
def test_a_setting_that_the_converter_loses_is_put_right(family, name, tmp_path):
    report = converted(changed_model(tmp_path, family, name))
    assert gate_of(report, "conversion").figures["kl"] < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [("gemma2", "query_pre_attn_scalar"), ("llama", "beta_fast"), ("qwen3", "attention_bias")],
)
def test_a_sample_of_the_sweep_is_refused_by_name(family, name, tmp_path):
    (problem,) = conversion_of(changed_model(tmp_path, family, name), "gguf").problems
    assert name in problem


@pytest.mark.slow
def test_settings_for_training_or_a_gpu_are_dropped_and_listed(tmp_path):
    source = make_family(tmp_path / "tiny", "mixtral")
    keys = {"output_router_logits": True, "attn_implementation": "flash_attention_2"}
    edit_json(source / "config.json", **keys)
    changes = " ".join(gate_of(converted(source), "source").figures["changes"])
    assert [key for key in keys if key not in changes] == []


@pytest.mark.slow
def test_a_gguf_too_large_unquantized_is_mapped_and_proven_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "runtime_device", lambda *_: None)
    findings = conversion_of(source := make_tiny_model(tmp_path / "tiny", seed=5), "gguf")
    assert (findings.problems, findings.figures["layers"]) == ([], 2)
    path = next(converted(source, "BF16").artifacts[0].path.glob("*.gguf"))
    model = load_model(path, "CPU")
    assert str(path) in {mapped.path for mapped in psutil.Process().memory_maps()}
    llama_cpp.llama_model_free(model)


@pytest.mark.slow
def test_an_ir_too_large_unquantized_is_proven_by_its_first_layers(tmp_path, monkeypatch):
    source = make_family(tmp_path / "tiny", "qwen3")
    sizes = []

    def holds_the_third_size(plan, target, weight_bytes, serve):
        sizes.append(weight_bytes)
        return "CPU" if len(sizes) == 3 else None

    monkeypatch.setattr(Plan, "runtime_device", holds_the_third_size)
    findings = conversion_of(source, "openvino")
    assert sizes == sorted(set(sizes), reverse=True)
    assert not findings.problems
    assert "the first 2 of 4 layers" in findings.summary
