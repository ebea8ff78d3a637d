"""`effort: auto` does as much work as a measurement calls for, and says what it did."""

import operator
from types import SimpleNamespace

import pytest

import modelkiln
from modelkiln.flow import solving
from modelkiln.flow.quantize import Quantizing
from modelkiln.quantize import jobs
from modelkiln.quantize.inputs import UnsolvableError
from tests.support.tiny import SMOL, edit_json, make_tiny_model
from tests.support.verdicts import Recorder, cli, gate_of

pytestmark = pytest.mark.slow

QUICK = {"gates.skip": ["behaviour", "tasks"]}
LITTLE_TEXT = {"targets.0.calibration.tokens": 256}


def export(source, out, quant="Q4_0", **options):
    options = {"settings": QUICK, "defer_smoke": True} | options
    return modelkiln.export(source, quant=quant, out=out, **options).artifacts[0]


def weights_of(artifact):
    return next(artifact.path.glob("*.gguf")).read_bytes()


def test_the_default_is_far_closer_than_the_stock_file_and_says_so(smol_repository):
    report = modelkiln.list_artifacts(smol_repository / SMOL / "int4")
    (made,), kl = report.artifacts, gate_of(report, "quality").figures["kl"]
    assert made.quantization.method == "solver"
    assert kl < 0.4 * made.quantization.stock_kl
    for text in (made.path / "README.md").read_text(), cli("list", made.path).stdout:
        assert "calibrated on" in text and "Quality: near the source" in text


def test_eight_bits_cost_nothing_extra(tiny_source, tmp_path):
    made = export(tiny_source, tmp_path, "Q8_0", progress=(progress := Recorder()))
    assert (made.quantization.method, made.quantization.stock_kl) == ("stock", None)
    assert not {"Measuring", "Running", "Solving"} & progress.stages


def test_a_stock_file_that_is_close_stays_and_is_measured_once(tiny_source, tmp_path):
    made = export(tiny_source, tmp_path / "a", "Q6_K", progress=(progress := Recorder()))
    assert "already close" in made.quantization.note and "Solving" not in progress.stages
    assert weights_of(made) == weights_of(export(tiny_source, tmp_path, "Q6_K", effort="fast"))


def test_a_base_model_is_calibrated_without_a_template(tmp_path):
    edit_json(
        make_tiny_model(source := tmp_path / "base") / "tokenizer_config.json", chat_template=None
    )
    report = modelkiln.export(source, quant="Q4_0", out=tmp_path, settings={"gates.strict": True})
    assert report.artifacts[0].quantization.method == "solver"
    assert gate_of(report, "quality").figures["kl"] < report.artifacts[0].quantization.stock_kl


def test_a_failure_of_the_solver_is_an_error_that_names_the_way_round(
    tiny_source, tmp_path, monkeypatch
):
    monkeypatch.setattr(jobs, "steps", SimpleNamespace(solve=operator.truediv), raising=False)
    with pytest.raises(modelkiln.KilnError, match=r"the solver failed.*--effort fast"):
        export(tiny_source, tmp_path, "Q4_1")
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_model_that_the_solver_cannot_take_gets_the_stock_quantizers_best(
    tiny_source, tmp_path, monkeypatch
):
    def refuse(*_):
        raise UnsolvableError("it has no single stack of layers")

    monkeypatch.setattr(solving, "_one_pass", refuse)
    made = export(tiny_source, tmp_path, "IQ4_NL", settings=QUICK | LITTLE_TEXT).quantization
    assert made.method == "imatrix" and "the solver cannot take this model" in made.note


def test_a_result_that_is_worse_than_the_stock_file_is_dropped(tiny_source, tmp_path, monkeypatch):
    kls = iter([0.2, 0.3])
    monkeypatch.setattr(Quantizing, "_measure", lambda *_: next(kls))
    made = export(tiny_source, tmp_path / "a", settings=QUICK | LITTLE_TEXT)
    assert "no gain" in made.quantization.note
    assert weights_of(made) == weights_of(export(tiny_source, tmp_path, effort="fast"))


def test_plan_predicts_the_time_and_disk(tiny_source):
    planned = modelkiln.plan(tiny_source).artifacts[0].plan
    assert planned["calibration"] == "solver"
    assert planned["calibration_seconds"] > 0 and planned["calibration_bytes"] > 0
    assert modelkiln.plan(tiny_source, quant="int8").artifacts[0].plan["calibration_bytes"] == 0
