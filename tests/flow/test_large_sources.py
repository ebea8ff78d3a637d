"""A source that is too large to decode gets the same gates. A tiny one is treated as such."""

import json

import pytest
from transformers import AutoTokenizer

import modelkiln
from modelkiln.cases.model import CASES_FILE, CaseSet
from modelkiln.flow import plan, stand_in
from modelkiln.source import spec
from modelkiln.source.generate import confirm
from modelkiln.source.reference import Generated, GreedyReply, Reference
from modelkiln.source.replies import Question, SourceReplies, WholeReply, loops
from modelkiln_serve.model.settings import ServeOptions
from tests.serve.pictures import disc, showing
from tests.support.sources import spec_of
from tests.support.tiny import make_reasoning_model, make_tiny_model
from tests.support.verdicts import Counting, gate_of, outcome, statuses

pytestmark = pytest.mark.slow

QUICK = {"gates.skip": ["tensors", "tokenizer"], "gates.max_kl": 10}
QUANTIZING = ("Quantizing", "Compressing")
NO_ROOM = ServeOptions(context=512, parallel=1, memory=10**6)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_reasoning_model(tmp_path_factory.mktemp("large") / "large")


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(spec, "_SMALL_MODEL_WEIGHTS", 0)


def reference_of(report):
    return Reference.read(report.artifacts[0].path / "modelkiln-reference.json")


@pytest.mark.parametrize(
    ("quant", "conversion"), [("Q8_0", "unquantized"), ("int8", "unquantized"), ("Q5_0", "8-bit")]
)
def test_its_conversion_writes_the_replies_the_turn_and_the_answers(
    quant, conversion, source, tmp_path, monkeypatch
):
    if conversion == "8-bit":
        monkeypatch.setattr(plan, "_BATCHED_SERVING", NO_ROOM)
    (cases := tmp_path / "cases.jsonl").write_text(json.dumps({"prompt": "?", "equals": "Rome."}))
    settings = QUICK | {"gates.cases": cases, "gates.min_pass_rate": 0}
    options = {"effort": "fast", "out": tmp_path, "progress": (progress := Counting())}
    report = modelkiln.export(source, quant=quant, settings=settings, reuse=False, **options)
    assert progress.count(f"Measuring the {conversion} conversion") == 1
    # The source has answered before the file exists, so the file cannot have answered for it.
    steps = [label.split()[0] for label in progress.labels]
    assert sum(map(steps.count, QUANTIZING)) == 1 + (conversion == "8-bit")
    assert "Asking" not in steps[max(i for i, s in enumerate(steps) if s in QUANTIZING) :]
    assert statuses(report)["behaviour"] == "passed"
    assert gate_of(report, "behaviour").figures["compared_with"] == "conversion"
    turn, replies = reference_of(report).turn, reference_of(report).replies.replies
    assert turn.ends and turn.reply.endswith("Paris.")
    assert len(replies) == 32 and sum(r.answer.strip() == "Paris." for r in replies) > 28
    assert report.artifacts[0].cases[0].source_reply.strip() == "Paris."


def test_its_unquantized_gguf_sees_the_images_of_cases(qwen_vl_source, tmp_path):
    cases = [
        {"messages": showing(disc(c), "?"), "max_tokens": 8, "equals": "a"} for c in ("red", "blue")
    ]
    (file := tmp_path / "cases.json").write_text(json.dumps(cases))
    skip = ["conversion", "tensors", "tokenizer", "quality", "behaviour", "tasks"]
    options = {"settings": {"gates.cases": file, "gates.skip": skip}, "defer_smoke": True}
    (made,) = modelkiln.export(
        qwen_vl_source, quant="Q8_0", out=tmp_path / "out", **options
    ).artifacts
    answers = CaseSet.model_validate_json((made.path / CASES_FILE).read_bytes()).source_answers
    red, blue = answers.values()
    assert not red.refusal and red.text != blue.text


def test_without_a_sound_conversion_the_source_scores_the_artifacts_replies(tmp_path, monkeypatch):
    wide = make_tiny_model(tmp_path / "wide", hidden_size=128, tie_word_embeddings=False)
    monkeypatch.setattr(stand_in, "_AGREEING_KL", -1)
    options = {"effort": "fast", "out": tmp_path / "models", "settings": QUICK}
    report = outcome(modelkiln.export, wide, quant="Q1_0", progress=(said := Counting()), **options)
    assert any("score the artifact's own replies" in note for note in said.notes)
    assert any("score the tasks' solutions" in note for note in said.notes)
    assert said.count("Measuring the unquantized") == 1
    result = gate_of(report, "behaviour")
    assert result.figures["compared_with"] == "artifact"
    # One bit a weight ruins it, and the source goes along with none of that.
    assert result.figures["source_unended_rate"] < 0.2 and result.status == "failed"


def test_the_source_does_not_go_along_with_silence_or_a_loop(tmp_path):
    # Taught on random questions, it misses a few, and which ones depends on the CPU.
    questions = [Question(language="en", text="Which city?")] * 3
    source = make_reasoning_model(tmp_path / "m", asked=questions[0].text)
    found, tokenizer = spec_of(source), AutoTokenizer.from_pretrained(source)
    texts = ["", "<think>\nA city.\n</think>\n\nParis.", "It is the city of the city, " * 8]
    replies = [WholeReply(text=t, answer=t, ended=not loops(t)) for t in texts]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Which city?"}], add_generation_prompt=True
    )["input_ids"]
    run_on = tokenizer.encode(f"{texts[1]} And so on")
    written = Generated(
        turn=GreedyReply(messages=None, prompt_ids=prompt, reply_ids=run_on, reply="", ends=False),
        replies=SourceReplies(
            questions=questions, replies=replies, max_tokens=99, longest_prompt=9
        ),
        reply_ids=list(map(tokenizer.encode, texts)),
    )
    checked = confirm(found, written, is_artifact=True)
    silent, right, looping = checked.replies.replies
    assert silent.text and right.text == texts[1] and not loops(looping.text)
    assert checked.turn.ends and checked.turn.reply == texts[1]


def test_its_conversion_samples_the_calibration_text(tiny_source, tmp_path):
    target = {"quant": "Q4_0", "imatrix": True, "calibration": {"tokens": 18432}}
    settings = {"targets": [target], "gates.skip": ["quality", "behaviour", "tasks"]}
    report = modelkiln.export(tiny_source, out=tmp_path, settings=settings, defer_smoke=True)
    assert report.artifacts[0].quantization.calibration_tokens == 18432
    assert reference_of(report).turn.reply_ids
