"""A ladder makes the usual sizes from shared work, and does without the rungs that fail."""

from collections import Counter
from dataclasses import replace

import pytest

import modelkiln
from modelkiln.flow import planning, solving
from modelkiln.flow.ladder import distinct_rungs
from modelkiln.flow.planning import planned
from modelkiln.flow.preflight import ExportOptions
from modelkiln.flow.quantize import Quantizing
from modelkiln.flow.release import drop_failed_rungs, sign_and_publish
from modelkiln.flow.resources import check_resources
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Target
from modelkiln.reports.describe import describe
from modelkiln.repository.store import Repository
from modelkiln.stages.run import start_run
from modelkiln_serve.model.manifest import GateResult
from tests.support.artifacts import add_artifact
from tests.support.verdicts import Counting, gate_of, outcome

GGUF = {"quant": "ladder", "format": "gguf"}
LITTLE_TEXT = {"targets.0.calibration.tokens": 256}
SLOW_GATES = ["behaviour", "tasks", "tokenizer"]
FAILED = [GateResult(gate="quality", status="failed", message="too far")]


def plan_of(source, settings=None, **flags):
    recipe = load_recipe(str(source), Overrides(**flags, settings=settings or {}))
    with start_run(modelkiln.Progress()) as run, planned(recipe, run) as plan:
        return plan


def variants(targets):
    return [target.variant_name for target in targets]


def weights_of(made):
    return next(path for path in made.path.iterdir() if path.stem.endswith(made.quant)).read_bytes()


@pytest.fixture(scope="module")
def info(tiny_source):
    return plan_of(tiny_source).info


def with_width(info, width):
    def widened(tensors):
        return {name: (*shape[:-1], width) for name, shape in tensors.items()}

    tensors = {key: widened(getattr(info, key)) for key in ("saved_tensors", "loaded_tensors")}
    return info.model_copy(update=tensors | {"row_widths": [width]})


@pytest.mark.parametrize(
    ("keys", "width", "expected", "lacking"),
    [
        ({"format": "gguf"}, 1024, "Q4_K_M Q5_K_M Q6_K Q8_0 Q3_K_M", ""),
        ({"format": "gguf"}, 576, "Q4_K_M Q5_K_M Q8_0 Q3_K_M", "Q6_K"),
        ({"format": "gguf"}, 80, "Q8_0", "Q4_K_M Q5_K_M Q6_K Q3_K_M"),
        ({}, 1024, "int4 int4-g32 int4-mixed int8", ""),
        ({}, 96, "int4 int4-mixed int8", "int4-g32"),
        ({}, 80, "int4 int8", "int4-g32 int4-mixed"),
        ({"device": "GPU"}, 1024, "int4-gpu int4-g32-gpu int4-mixed-gpu int8-gpu", ""),
        ({"device": "NPU"}, 1024, "int4-npu int8-npu", ""),
    ],
)
def test_the_rungs_suit_the_format_the_device_and_the_rows(info, keys, width, expected, lacking):
    rungs, notes = distinct_rungs(Target(quant="Ladder", **keys), with_width(info, width))
    assert variants(rungs) == expected.split()
    assert [note.split()[4].rstrip(",") for note in notes] == lacking.split()


@pytest.mark.parametrize(("format", "expected"), [("gguf", "Q8_0 F16"), ("openvino", "int8 fp16")])
def test_an_encoder_keeps_eight_bits_or_more(info, format, expected):
    task = replace(info.task_config, task="embeddings")
    encoder = info.model_copy(update={"task_config": task})
    ladder = Target(quant="ladder", format=format, effort="best")
    assert variants(distinct_rungs(ladder, encoder)[0]) == expected.split()
    ladder = Target(quant="ladder", format=format, calibration={"tokens": 512})
    with pytest.raises(modelkiln.InputError, match="nothing would use calibration"):
        distinct_rungs(ladder, encoder)


def test_a_key_goes_to_the_rungs_that_use_it(info):
    ladder = Target(**GGUF, imatrix=True, calibration={"tokens": 512}, default=True)
    rungs = distinct_rungs(ladder, info)[0]
    assert variants(rung for rung in rungs if not rung.imatrix) == ["Q8_0"]
    assert variants(rung for rung in rungs if rung.default) == ["Q4_K_M"]
    assert Counter(rung.calibration.tokens for rung in rungs)[512] == 3


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([{"quant": "ladder", "variant": "a"}], "variant: each rung"),
        ([{"quant": "ladder", "group_size": 32}], "group_size: each rung"),
        ([{"quant": "ladder", "max_size": "1GB"}], "a budget needs"),
        ([{"quant": "ladder"}, {"quant": "LADDER"}], "two openvino targets are a ladder"),
        ([{"quant": "lader", "format": "gguf"}], "did you mean 'ladder'"),
    ],
)
def test_what_a_ladder_cannot_honour_is_refused(targets, message):
    with pytest.raises(modelkiln.InputError, match=message):
        load_recipe("a/b", Overrides(settings={"targets": targets}))


def test_the_flag_makes_one_ladder_in_each_of_the_recipes_formats():
    targets = [{"quant": "Q4_K_M"}, {"quant": "Q8_0"}, {"quant": "int8"}]
    recipe = load_recipe("a/b", Overrides(quant="ladder", settings={"targets": targets}))
    assert [(t.format, t.quant) for t in recipe.targets] == [
        ("gguf", "ladder"),
        ("openvino", "ladder"),
    ]


def test_a_named_target_takes_its_rungs_place_and_must_pass(tiny_source):
    plan = plan_of(tiny_source, {"targets": [GGUF, {"quant": "Q4_K_M", "effort": "best"}]})
    assert variants(plan.targets) == ["Q4_K_M", "Q5_K_M", "Q8_0", "Q3_K_M"]
    assert plan.targets[0].effort == "best" and plan.ladders == [variants(plan.targets[1:])]


def test_the_plan_counts_shared_work_once(tiny_source):
    plan = plan_of(tiny_source, **GGUF)
    first, second = plan.targets[:2]
    alone = replace(plan, targets=[second])
    assert variants(plan.solved_with(second)) == ["Q4_K_M", "Q5_K_M", "Q3_K_M"]
    assert plan.seconds(second) < alone.seconds(second) == plan.seconds(first)
    shared, own = plan.calibration_cost(second), alone.calibration_cost(second)
    assert 0 < shared.seconds < own.seconds and shared[1:] == own[1:]


def test_the_plan_says_once_what_holds_for_every_rung(tiny_source, tmp_path):
    report = modelkiln.plan(tiny_source, **GGUF, out=tmp_path)
    said = [*report.lines, *(line for made in report.artifacts for line in made.lines)]
    assert sum(line.startswith("Disk:") for line in said) == 1
    assert sum(line.startswith("Calibration:") for line in said) == len(report.artifacts)


def test_a_rung_that_does_not_fit_is_not_made(tiny_source, tmp_path):
    serve = {"serve.context": 512, "serve.parallel": 1}
    whole = plan_of(tiny_source, serve, **GGUF)
    needs = [whole.fit(target).total_bytes for target in whole.targets]
    plan = plan_of(tiny_source, serve | {"serve.memory": needs[0]}, **GGUF)
    plan, unfit = check_resources(plan, tmp_path, deferred=False)
    assert variants(plan.targets) == ["Q4_K_M", "Q3_K_M"]
    assert [(made.variant, made.gates[0].gate) for made in unfit] == [
        ("Q5_K_M", "fit"),
        ("Q8_0", "fit"),
    ]
    plan = plan_of(tiny_source, serve | {"serve.memory": min(needs) - 1}, **GGUF)
    with pytest.raises(modelkiln.MachineError, match="Q3_K_M will not fit"):
        check_resources(plan, tmp_path, deferred=False)


@pytest.mark.parametrize(
    ("flags", "targets", "is_ok", "is_published"),
    [
        (GGUF, [{}], True, True),
        ({"quant": "Q3_K_M,Q8_0"}, [{}], False, True),
        ({}, [{"quant": "Q3_K_M"}, {"quant": "Q8_0"}], False, False),
    ],
)
def test_what_a_failed_gate_means_for_the_others(
    tiny_source, tmp_path, flags, targets, is_ok, is_published
):
    settings = {"targets": targets, "publish": [str(tmp_path / "published")]}
    recipe = load_recipe("a/b", Overrides(**flags, settings=settings))
    plan = plan_of(tiny_source, settings, **flags)
    failed = plan.stub(Target(quant="Q3_K_M"), gates=FAILED)
    stored = describe(add_artifact(tmp_path / "models", variant="Q8_0"))
    report = modelkiln.Report(artifacts=[failed, stored])
    drop_failed_rungs(plan, report, [], tmp_path)
    try:
        sign_and_publish(recipe, report, [], ExportOptions(tmp_path))
    except modelkiln.GateError as error:
        assert "Q3_K_M failed the quality gate: too far" in str(error)
    assert (report.ok, failed.dropped) == (is_ok, is_ok)
    assert bool(stored.published) == (tmp_path / "published").exists() == is_published


def test_the_earlier_version_of_a_dropped_rung_is_named(tiny_source, tmp_path):
    plan, earlier = plan_of(tiny_source, **GGUF), describe(add_artifact(tmp_path, "Q3_K_M"))
    failed = earlier.model_copy(update={"path": None, "gates": FAILED})
    report = modelkiln.Report(artifacts=[failed, describe(add_artifact(tmp_path, "Q8_0"))])
    drop_failed_rungs(plan, report, [], tmp_path)
    assert [made.variant for made in report.artifacts] == ["Q8_0", "Q3_K_M"]
    assert report.lines[-1] == f"{earlier.served_name} stays as an earlier export made it."


def test_a_ladder_with_no_rung_left_has_failed(tiny_source, tmp_path):
    plan = plan_of(tiny_source, **GGUF)
    report = modelkiln.Report(artifacts=[plan.stub(t, gates=FAILED) for t in plan.targets])
    drop_failed_rungs(plan, report, [], tmp_path)
    assert len(report.gate_failures()) == len(plan.targets)


@pytest.mark.slow
def test_one_pass_gives_each_rung_the_bytes_that_it_has_alone(tiny_source, tmp_path):
    # Every stock file under 8 bits is beyond this limit, and so is solved.
    settings = LITTLE_TEXT | {"gates.max_kl": 1e-6, "gates.skip": [*SLOW_GATES, "tensors"]}
    options = {"out": tmp_path, "settings": settings, "defer_smoke": True}
    ladder = modelkiln.export(tiny_source, **GGUF, progress=(progress := Counting()), **options)
    methods = [made.quantization.method for made in ladder.artifacts]
    assert methods == ["solver", "solver", "stock", "solver"]
    assert progress.count("Running the calibration text") == 1
    assert progress.count("Converting") <= 1 and progress.count("Checking the unquantized") <= 1

    made = ladder.artifacts[-1]
    (alone,) = modelkiln.export(tiny_source, quant=made.quant, name="alone", **options).artifacts
    assert "weights" not in alone.reused and weights_of(made) == weights_of(alone)
    # Only the widest of the solved rungs had a stock file made and measured.
    assert [bool(m.quantization.stock_kl) for m in ladder.artifacts] == [False, True, False, False]
    assert "even the stock Q5_K_M has a KL of" in made.quantization.note
    assert alone.quantization.stock_kl > ladder.artifacts[1].quantization.stock_kl


@pytest.mark.slow
def test_if_the_wider_rung_gains_nothing_the_narrower_is_measured_itself(
    tiny_source, tmp_path, monkeypatch
):
    # For each, the KL of the stock file and then of the solved one.
    kls = {"Q5_0": iter([0.1, 0.2]), "Q4_0": iter([0.4, 0.3])}
    monkeypatch.setattr(Quantizing, "_measure", lambda step, _: next(kls[step.build.target.quant]))
    settings = LITTLE_TEXT | {"gates.skip": [*SLOW_GATES, "tensors"]}
    narrow, wide = modelkiln.export(
        tiny_source,
        quant="Q4_0,Q5_0",
        name="flat",
        out=tmp_path,
        settings=settings,
        defer_smoke=True,
    ).artifacts
    assert "no gain" in wide.quantization.note
    assert (narrow.quantization.method, narrow.quantization.stock_kl) == ("solver", 0.4)


@pytest.mark.slow
def test_rungs_that_fail_are_left_out_with_the_reason(tiny_source, tmp_path):
    # The rows of this model are too short for K-quants, and `tensors` warns of that.
    settings = LITTLE_TEXT | {"targets.0.imatrix": True, "gates.strict": True}
    options = {"settings": settings | {"gates.skip": SLOW_GATES}, "defer_smoke": True}
    report = modelkiln.export(
        tiny_source, **GGUF, out=tmp_path, progress=(progress := Counting()), **options
    )
    assert report.ok and progress.count("Computing an importance matrix") <= 1
    assert [made.dropped for made in report.artifacts] == [False, True, True, True]
    assert gate_of(report, "tensors", -1).status == "failed"
    row = next(row for row in report.variants if row.label == "Q3_K_M")
    assert row.result == "left out: failed tensors" and row.fault.startswith("rows")
    assert [artifact.manifest.variant for artifact in Repository(tmp_path).artifacts()] == ["Q8_0"]


@pytest.mark.slow
def test_a_rung_that_has_failed_starts_no_server(tiny_source, tmp_path, monkeypatch):
    rung = Target(quant="Q8_0", gates={"max_kl": 1e-9, "skip": SLOW_GATES})
    monkeypatch.setattr(planning, "distinct_rungs", lambda *_: ([rung], []))
    report = outcome(modelkiln.export, tiny_source, **GGUF, out=tmp_path)
    assert gate_of(report, "smoke").message == "not run, since quality failed"


@pytest.mark.slow
def test_a_failed_pass_is_not_repeated_and_spares_the_other_rungs(
    tiny_source, tmp_path, monkeypatch
):
    passes = []

    def run_out(steps):
        passes.append(len(steps))
        raise modelkiln.MachineError("no memory")

    monkeypatch.setattr(solving, "_one_pass", run_out)
    targets = [{"quant": q, "effort": "best"} for q in ("Q4_1", "Q5_1")] + [{"quant": "Q8_0"}]
    settings = {"targets": targets, "gates.skip": [*SLOW_GATES, "tensors"]}
    with pytest.raises(modelkiln.MachineError, match=r"^no memory$") as failure:
        modelkiln.export(tiny_source, out=tmp_path, settings=settings, defer_smoke=True)
    assert passes == [2]
    assert [bool(made.path) for made in failure.value.report.artifacts] == [False, False, True]
