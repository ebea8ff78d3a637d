"""The `tasks` gate: its rule, and real models that keep or lose an ability."""

import pytest

import modelkiln
from modelkiln.cases.model import Expect
from modelkiln.common.findings import CannotRunError, Findings
from modelkiln.gates.tasks import judge
from modelkiln.source import answer_tasks
from modelkiln.tasks.model import AnsweredItem, Item, Outcome, Pair, SourceTasks
from modelkiln_serve.chat.history import HERMES_EXAMPLE, with_tool_listing
from tests.support.sources import spec_of
from tests.support.tiny import SMOL, make_model_with_channels, make_reasoning_model
from tests.support.verdicts import assert_fails, gate_of, outcome

QUICK = ["conversion", "tensors", "tokenizer", "quality", "behaviour"]


def judged(limit=None, bits=8, **counts):
    """Each ability is given as how many items both pass, are lost, and are gained."""
    kinds = (True, True), (False, True), (True, False)
    pairs = [
        Pair(task, "Why?", Outcome(passed=ours, reply="Ours."), Outcome(passed=theirs, reply="So."))
        for task, each in counts.items()
        for (ours, theirs), count in zip(kinds, each, strict=True)
        for _ in range(count)
    ]
    source = SourceTasks(seed=0, answered=[], left_out=["recall"], written_by="source")
    judge(source, pairs, bits, limit, "Use more bits.", findings := Findings())
    return findings


def test_a_few_flips_pass_and_are_reported():
    found = judged(tools=(14, 3, 1), json=(8, 2, 0))
    assert not found.problems and "not tested, since the source fails too: recall" in found.summary
    assert (found.figures["score"], found.figures["recovery"]) == (0.8214, 0.8519)
    assert found.figures["by_task"]["json"]["recovery"] == 0.8
    assert [each["lost"] for each in found.figures["flipped"]].count(True) == 5


def test_one_lost_ability_fails_though_gains_elsewhere_hide_it_in_the_total():
    counts = {"tools": (6, 12, 0), "json": (3, 0, 7), "format": (4, 0, 6)}
    (problem,) = judged(**counts).problems
    for words in "calling tools", "Use more bits.", "gates.min_recovery: 0.3.", "'Ours.'":
        assert words in problem
    assert judged(0.9, **counts).problems and not judged(0.3, **counts).problems


def test_a_file_that_never_calls_fails_though_it_gains_where_no_call_fits():
    right, wrong = Outcome(passed=True, reply="So."), Outcome(passed=False, reply="No.")
    pairs = [Pair("tools", "Find it.", wrong, right, needs_call=True)] * 12
    pairs += [Pair("tools", "Hello.", right, wrong)] * 3 + [Pair("json", "?", right, right)] * 50
    source = SourceTasks(seed=0, answered=[], left_out=[], written_by="source")
    judge(source, pairs, 4, None, "", findings := Findings())
    assert "calling tools: it passes 0 of 12" in findings.problems[0]


def test_a_loss_that_is_spread_over_the_abilities_fails_in_the_total():
    counts = dict.fromkeys(("tools", "json", "format", "arithmetic"), (7, 3, 0))
    assert "a recovery of 70%" in judged(**counts).problems[0]
    assert not judged(0.7, **counts).problems


def test_at_4_bits_a_clear_loss_fails_only_if_it_is_large():
    modest = dict.fromkeys(("tools", "json", "format", "arithmetic"), (8, 2, 0))
    assert judged(bits=8, **modest).problems and not judged(bits=4, **modest).problems
    assert "calling tools" in judged(bits=4, **modest | {"tools": (6, 10, 0)}).problems[0]


def test_a_limit_fails_what_chance_could_explain():
    assert "under gates.min_recovery 0.95" in judged(0.95, json=(9, 1, 0)).problems[0]


def test_a_source_without_abilities_raises_no_alarm_and_meets_no_limit():
    assert not judged().problems and judged().figures["recovery"] is None
    with pytest.raises(CannotRunError):
        judged(0.9)


def test_the_default_file_of_a_real_model_passes(smol_repository):
    result = gate_of(modelkiln.list_artifacts(smol_repository / SMOL / "int4"), "tasks")
    assert result.status == "passed" and result.figures["items"] >= 10
    assert result.figures["compared_with"] == "source" and "min_recovery" not in result.figures


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It reasons before every answer, and no switch turns that off."""
    return make_model_with_channels(tmp_path_factory.mktemp("thinker") / "thinker")


def city(solution, max_tokens=7):
    expect = Expect(answer=solution)
    return Item(
        ability="recall", prompt="Where?", solution=solution, expect=expect, max_tokens=max_tokens
    )


@pytest.mark.slow
def test_a_reply_that_runs_out_while_reasoning_is_led_to_its_answer_on_both_sides(
    thinker, tmp_path, monkeypatch
):
    # Led to its answer, this model says what it would have reasoned: "A city."
    items = [city("city"), city("Paris", 32), city("Rome")]
    monkeypatch.setattr("modelkiln.source.stages.generate", lambda *_: items)
    settings = {"gates.skip": QUICK, "gates.seed": 7}
    modelkiln.export(thinker, quant="Q8_0", out=tmp_path, settings=settings, defer_smoke=True)
    with pytest.raises(modelkiln.InputError, match="eval --seed"):
        modelkiln.smoke(tmp_path, settings={"gates.seed": 8})
    figures = gate_of(modelkiln.smoke(tmp_path), "tasks").figures
    assert (figures["score"], figures["source_score"], figures["seed"]) == (0.6667, 0.6667, 7)


def test_a_file_that_lacks_an_ability_of_its_source_is_not_stored(thinker, tmp_path, monkeypatch):
    # As if the source had said Rome.
    known = AnsweredItem(
        item=city("Rome", 32), source=Outcome(passed=True, reply="Rome."), tokens=64
    )
    of_source = SourceTasks(seed=0, answered=[known] * 7, left_out=[], written_by="source")
    monkeypatch.setattr("modelkiln.flow.build.compute_tasks", lambda *_: of_source)
    settings = {"gates.skip": QUICK}
    report = outcome(modelkiln.export, thinker, quant="Q8_0", out=tmp_path, settings=settings)
    assert_fails(gate_of(report, "tasks"), "finding a fact", "it says 'Paris.'; the source says")
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.slow
def test_where_nothing_can_decode_the_source_passes_only_what_it_would_write(tmp_path):
    tools = [{"type": "function", "function": {"name": "find"}}]
    (asked,) = with_tool_listing([{"role": "user", "content": "Find 7."}], tools, HERMES_EXAMPLE)
    call = '<tool_call>\n{"name": "find", "arguments": {"id": 7}}\n</tool_call>'
    agent = make_reasoning_model(tmp_path / "agent", f"{call}<|im_end|>", asked["content"])
    wanted = [
        *({"expect": {"tool_call": {"name": "find", "arguments": {"id": n}}}} for n in (7, 8)),
        *({"expect": {"answer": text}, "solution": text} for text in (call, "Found.")),
    ]
    items = [
        Item(ability="tools", prompt="Find 7.", tools=tools, max_tokens=9, **each)
        for each in wanted
    ]
    scored = answer_tasks.score(spec_of(agent), items)
    assert [each.source.passed for each in scored] == [True, False, True, False]
