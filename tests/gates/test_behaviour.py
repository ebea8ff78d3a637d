import json
import shutil
from contextlib import closing
from functools import partial

import pytest

import modelkiln
from modelkiln.common.findings import Findings
from modelkiln.gates import behaviour
from modelkiln.gates.find_models import CheckOptions, find_models
from modelkiln.gates.probes.client import ProbeReply
from modelkiln.recipe.keys import GateOptions
from modelkiln.repository.figures import REPLY_FAULTS
from modelkiln.source.replies import (
    Question,
    RenderedPrompt,
    SourceReplies,
    WholeReply,
    built_in_questions,
    loops,
)
from modelkiln.stages.run import start_run
from tests.serve.harness import Server
from tests.support.tiny import SMOL, make_model_with_channels, make_reasoning_model
from tests.support.verdicts import assert_fails, gate_of, outcome, statuses, verdict

LOOP = "It is the city that is both the city and the city, " * 4


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LOOP, True),
        ("熊猫吃竹子，竹子是熊猫吃的。" * 12, True),
        ("Paris. Paris. Paris.", False),
        (" ".join(f"{n} times seven is {n * 7}." for n in range(1, 20)), False),
    ],
)
def test_what_counts_as_a_loop(text, expected):
    assert loops(text) == expected


@pytest.mark.parametrize(
    ("only_ours", "only_theirs", "expected"),
    [(21, 3, True), (10, 1, True), (7, 0, True), (5, 0, False), (14, 7, False), (0, 9, False)],
)
def test_an_excess_is_clear_if_it_is_large_and_unlikely_by_chance(only_ours, only_theirs, expected):
    assert behaviour.Tally(only_ours, only_theirs, both=3).is_clear_excess == expected


def test_healthy_exports_get_no_alarm(smol_repository, tiny_repository):
    for repository in smol_repository, tiny_repository:
        for index in (0, 1):
            result = gate_of(modelkiln.list_artifacts(repository), "behaviour", index)
            assert (result.status, result.warnings, result.device) == ("passed", [], "CPU")


@pytest.mark.slow
def test_the_stock_4_bit_file_of_a_small_model_is_not_stored(smol_repository, tmp_path):
    settings = {"gates.skip": ["tensors", "tokenizer", "quality"]}
    options = {"quant": "Q4_0", "effort": "fast", "out": tmp_path, "settings": settings}
    result = gate_of(outcome(modelkiln.export, SMOL, **options), "behaviour")
    assert_fails(result, "into a loop", "--effort auto", "gates.max_loop_rate", "the source says")
    assert not list(tmp_path.rglob("*.gguf"))


@pytest.mark.slow
def test_a_limit_on_loops_holds_whatever_the_source_does_and_is_on_the_card(repository_copy):
    # A random model loops, as its source does.
    folder = repository_copy / "tiny/Q8_0"
    report = outcome(modelkiln.smoke, folder, settings={"gates.max_loop_rate": 0})
    assert_fails(gate_of(report, "behaviour"), "gates.max_loop_rate 0")
    assert not report.artifacts[0].verified
    assert modelkiln.smoke(folder, settings={"gates.max_loop_rate": 1}).artifacts[0].verified
    assert "accepts up to 100% (gates.max_loop_rate)" in (folder / "README.md").read_text()


@pytest.mark.parametrize("variant", ["Q8_0", "int8"])
@pytest.mark.slow
def test_the_batched_replies_are_the_chat_routes_and_repeat(tiny_repository, variant):
    questions = built_in_questions()[:12]
    with start_run(modelkiln.Progress()) as run:
        (ctx,) = find_models(tiny_repository / "tiny" / variant, CheckOptions(), run)
        first, again = (behaviour.ask_all(ctx, questions, 8) for _ in range(2))
        with closing(ctx.server):
            ask = partial(ctx.start_server().ask, "tiny", max_tokens=8)
            alone = [ask([{"role": "user", "content": each.text}]) for each in questions]
    assert first == again and len({reply.text for reply in first}) > 1
    # Batching may tip a near tie.
    pairs = zip(first, alone, strict=True)
    assert sum(one.text.strip() == other.text.strip() for one, other in pairs) >= 8


@pytest.mark.slow
def test_a_template_that_takes_only_typed_parts_gets_the_questions(llava_repository):
    questions = built_in_questions()
    prompts = behaviour.render_prompts(
        "openvino", llava_repository / "llava/int8", questions, "vision"
    )
    assert all(one.text in prompt.text for one, prompt in zip(questions, prompts, strict=True))


def test_a_reply_counts_only_until_it_loops():
    whole = ProbeReply(LOOP + " ".join(map(str, range(999))), finish_reason="stop")
    cut = behaviour._until_it_loops(RenderedPrompt("", []), whole)
    assert loops(cut.text) and not cut.ended and not loops(whole.text)


def said(text, ended=True):
    return WholeReply(text=text, answer=text, ended=ended)


SOUND, RUNS_ON = said("Yes."), said("Yes. It goes on", ended=False)


def judged(planted, original=SOUND, written_by="source", room=112, **limits):
    """The findings where these replies stand among sound ones."""
    questions = [Question(language="en", text=f"Question {n}?") for n in range(32)]
    source = SourceReplies(
        questions=questions,
        replies=[original] * 32,
        max_tokens=112,
        longest_prompt=40,
        written_by=written_by,
    )
    replies, findings = planted + [SOUND] * (32 - len(planted)), Findings()
    behaviour.judge(source, replies, room, GateOptions(**limits), "Use more bits.", findings)
    return findings


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (said(LOOP, ended=False), "loop"),
        (RUNS_ON, "unended"),
        (said(""), "empty"),
        (said("Это очень большой и старый город у моря."), "language"),
        (said("Das ist eine sehr alte Stadt am Meer."), "language"),
    ],
)
def test_each_fault_fails_unless_its_own_limit_accepts_it(reply, kind):
    key = f"max_{kind}_rate"
    (problem,) = judged([reply] * 11).problems
    assert f"11 of 32 replies {REPLY_FAULTS[kind]}" in problem
    assert "Use more bits." in problem and f"gates.{key}: 0.35" in problem
    accepted = judged([reply] * 11, **{key: 0.35})
    assert not accepted.problems and not accepted.warnings and key in accepted.summary
    assert f"over gates.{key} 0.3" in judged([reply] * 11, **{key: 0.3}).problems[0]
    assert judged([reply] * 11, **{other: 1 for other in behaviour.LIMITS if other != key}).problems
    assert not judged([reply] * 3).problems
    assert not judged([reply] * 32, original=reply).problems


def test_a_reply_that_loops_does_not_count_as_a_change_of_language_too():
    looping = said("熊猫吃竹子，竹子是熊猫吃的。" * 12, ended=False)
    findings = judged([looping] * 16, max_loop_rate=1)
    assert not findings.problems
    assert (findings.figures["loop_rate"], findings.figures["language_rate"]) == (0.5, 0)
    assert not judged([said("Das ist eine sehr alte Stadt am Meer.")] * 16, looping).problems


def test_a_reply_that_is_only_cut_short_is_no_fault():
    reasoning = WholeReply(text="Let me think this over at length", answer="", ended=False)
    assert not judged([reasoning] * 32).problems
    assert not judged([RUNS_ON] * 32, room=40).problems


def test_a_source_that_scores_replies_objects_by_stopping_or_in_the_first_words():
    start = "Rome is an old city on the river Tiber, and it"
    replies = [said(f"{start} goes on", ended=False)] * 32
    assert judged(replies, said(start), "artifact").problems
    assert judged(replies, said("Paris"), "artifact").problems
    assert not judged(replies, said(f"{start} has"), "artifact").problems


@pytest.mark.slow
def test_a_reasoning_model_is_exported_in_both_formats(tmp_path):
    settings = {"targets": [{"quant": "Q8_0"}, {"quant": "int8"}]}
    report = modelkiln.export(
        make_reasoning_model(tmp_path / "thinker"), out=tmp_path, settings=settings
    )
    for index in (0, 1):
        assert "Paris." in gate_of(report, "smoke", index).figures["samples"][0]["reply"]
        result = gate_of(report, "behaviour", index)
        assert (result.status, result.warnings) == ("passed", [])


@pytest.mark.slow
def test_a_model_that_reasons_in_a_channel_passes_and_answers_with_the_other(tmp_path):
    source = make_model_with_channels(tmp_path / "m")
    made = modelkiln.export(source, quant="Q8_0", out=tmp_path / "out").artifacts[0].path
    alone = shutil.copy(next(made.glob("*.gguf")), tmp_path)
    assert verdict(alone, "tokenizer").status == "passed"
    with Server(tmp_path, tmp_path / "out").wait_ready() as server:
        chat = [{"role": "user", "content": "Which city?"}]
        reply = server.client.chat.completions.create(model="m", messages=chat, temperature=0)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("A city.", "Paris.")


@pytest.mark.slow
def test_an_artifact_from_before_the_gate_stays_proven(tiny_source, tmp_path):
    settings = {"gates.skip": ["behaviour", "tasks"]}
    made = modelkiln.export(tiny_source, quant="Q8_0", out=tmp_path / "a", settings=settings)
    folder = shutil.copytree(made.artifacts[0].path, tmp_path / "old")
    manifest = json.loads((folder / "modelkiln.json").read_text())
    manifest["gates"] = [gate for gate in manifest["gates"] if gate["status"] != "skipped"]
    del manifest["quantization"], manifest["recipe"]["gates"]
    (folder / "modelkiln.json").write_text(json.dumps(manifest))
    assert set(statuses(modelkiln.smoke(folder)).values()) == {"passed"}
    assert modelkiln.publish(folder, tmp_path / "published").artifacts[0].published
    with pytest.raises(modelkiln.InputError, match=r"max_loop_rate.*export again"):
        modelkiln.smoke(folder, settings={"gates.max_loop_rate": 0.1})
