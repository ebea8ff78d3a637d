"""The user's cases, through real servers."""

import json
from xml.etree import ElementTree

import pytest
from PIL import Image

import modelkiln
from modelkiln.cases.model import CASES_FILE, Answer
from modelkiln.cases.reading import read_cases
from modelkiln.commands.compare import ask_cases
from modelkiln.common.progress import SILENT
from modelkiln.recipe.loading import load_recipe
from modelkiln.repository.artifact import Artifact
from modelkiln.source.fetch import fetch_source
from modelkiln.source.resolve import open_source
from modelkiln.source.stages import Author, compute_answers
from modelkiln.stages.run import start_run
from modelkiln_serve.chat.history import HERMES_EXAMPLE, with_tool_listing
from tests.support.tiny import CROSS_ENCODER, MINILM, make_reasoning_model
from tests.support.verdicts import Recorder, assert_fails, cli, gate_of, outcome, snapshot

SECRET = "Where is order 5521 of Zyxwell?"
TOOLS = [{"type": "function", "function": {"name": "find"}}]
CALL = '<tool_call>\n{"name": "find", "arguments": {"id": 5521}}\n</tool_call>'
ASKED = {"prompt": SECRET, "tools": TOOLS, "max_tokens": 60}
RIGHT = ASKED | {"expect": {"tool_call": {"name": "find", "arguments": {"id": 5521}}}}
WRONG = ASKED | {"name": "a <b> case", "expect": {"contains": "Qwxyz"}}
QUICK = {"gates.skip": ["tensors", "tokenizer", "quality", "behaviour", "tasks"]}


def write(folder, *cases):
    (file := folder / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    return file


def holds_the_secret(root):
    return [name for name, data in snapshot(root).items() if b"Zyxwell" in data or b"Qwxyz" in data]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """It reasons, and then calls the tool."""
    (message,) = with_tool_listing([{"role": "user", "content": SECRET}], TOOLS, HERMES_EXAMPLE)
    reply = f"<think>\nQwxyz\n</think>\n{CALL}<|im_end|>"
    return make_reasoning_model(
        tmp_path_factory.mktemp("agent") / "agent", reply, message["content"]
    )


def export(source, out, cases, *, defer_smoke=False, **gates):
    settings = QUICK | {f"gates.{key}": value for key, value in (gates | {"cases": cases}).items()}
    return modelkiln.export(
        source, quant="Q8_0", out=out, settings=settings, defer_smoke=defer_smoke
    )


@pytest.mark.slow
def test_a_failed_case_stops_the_export_and_blames_the_source(agent, tmp_path):
    flags = [
        f"--set=gates.cases={write(tmp_path, RIGHT, WRONG)}",
        "--set=gates.skip=[behaviour,tasks]",
    ]
    out, junit = tmp_path / "models", tmp_path / "junit.xml"
    done = cli("export", agent, "--quant=Q8_0", "--out", out, "--junit", junit, *flags)
    assert done.returncode == 1 and not snapshot(out)
    for words in ("1 of 2", "The source fails too (line 2)", SECRET, "Qwxyz", 'find({"id": 5521})'):
        assert words in done.stderr
    tests = ElementTree.parse(junit).findall(".//testcase[@classname='agent:Q8_0.cases']")
    assert [test.find("failure") is None for test in tests] == [True, False]
    assert tests[1].get("name") == "a <b> case"


@pytest.mark.slow
def test_the_cases_stay_out_of_an_artifact_unless_the_recipe_asks(agent, tmp_path):
    cases, out = write(tmp_path, RIGHT, WRONG), tmp_path / "models"
    result = gate_of(export(agent, out, cases, min_pass_rate=0.5), "cases")
    assert (result.status, result.figures["pass_rate"]) == ("passed", 0.5)
    assert (result.figures["source_passed"], result.figures["source_pass_rate"]) == (1, 0.5)
    assert SECRET in result.warnings[0]
    assert b"Zyxwell" not in b"".join(snapshot(out).values())
    export(agent, out, cases, min_pass_rate=0.5, record_cases=True)
    assert {"agent/Q8_0/modelkiln.json", f"agent/Q8_0/{CASES_FILE}"} <= {*holds_the_secret(out)}


@pytest.mark.slow
def test_a_deferred_artifact_takes_its_cases_to_the_device_and_drops_them_there(agent, tmp_path):
    cases, out = write(tmp_path, RIGHT, WRONG), tmp_path / "models"
    assert gate_of(export(agent, out, cases, defer_smoke=True), "cases").status == "deferred"
    cases.unlink()
    with pytest.raises(modelkiln.GateError, match="not proven"):
        modelkiln.publish(out, tmp_path / "published")
    assert_fails(gate_of(outcome(modelkiln.smoke, out), "cases"), "The source fails too", SECRET)
    assert modelkiln.smoke(out, settings={"gates.min_pass_rate": 0.5}).artifacts[0].verified
    assert b"Zyxwell" not in b"".join(snapshot(out).values())
    assert modelkiln.validate(out).ok


@pytest.mark.slow
def test_a_case_that_only_the_artifact_fails_is_blamed_on_the_conversion(
    agent, tmp_path, monkeypatch
):
    # As if the converter had lost the template's form of a call.
    monkeypatch.setattr("modelkiln.gates.probes.cases._answer", lambda _: Answer(text="Sorry."))
    report = outcome(export, agent, tmp_path / "models", write(tmp_path, RIGHT))
    assert_fails(gate_of(report, "cases"), "The source passes (line 1)", "Sorry.")


def test_a_bad_file_is_refused_before_anything_is_converted(tiny_source, repository_copy, tmp_path):
    settings, progress = {"gates.cases": write(tmp_path, RIGHT, {"prompt": "a"})}, Recorder()
    with pytest.raises(modelkiln.InputError, match=r"cases\.jsonl:2"):
        modelkiln.export(tiny_source, out=tmp_path / "out", settings=settings, progress=progress)
    assert not progress.stages
    before = snapshot(repository_copy)
    with pytest.raises(modelkiln.InputError, match=r"cases\.jsonl:2"):
        modelkiln.smoke(repository_copy, settings=settings)
    assert snapshot(repository_copy) == before
    for verb, path in (modelkiln.plan, tiny_source), (modelkiln.smoke, repository_copy):
        with pytest.raises(modelkiln.InputError, match="min_pass_rate needs"):
            verb(path, settings={"gates.min_pass_rate": 0.5})


def source_answers(source, file):
    with start_run(SILENT) as run, open_source(load_recipe(source), run) as opened:
        answers = compute_answers(fetch_source(opened, run), run, Author(), read_cases(file))
        return list(answers.values())


@pytest.mark.parametrize(
    ("repository", "source", "key"),
    [("embedding_repository", MINILM, "nearest"), ("rerank_repository", CROSS_ENCODER, "top")],
)
def test_encoders_are_asked_which_document_comes_first(repository, source, key, request, tmp_path):
    asked = {"query": "How do I bake bread?", "documents": ["Trains.", "Knead the bread dough."]}
    file = write(tmp_path, asked | {key: 1}, asked | {key: "Trains."})
    artifact = Artifact.open(request.getfixturevalue(repository) / source / "int8")
    results = ask_cases(artifact, file, SILENT)
    assert [result.fault for result in results] == [None, "document 1 comes before 0"]
    assert [answer.best for answer in source_answers(source, file)] == [1, 1]


def test_an_image_reaches_the_artifact_and_the_source(llava_source, llava_repository, tmp_path):
    cases = []
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(tmp_path / f"{colour}.png")
        cases.append({"prompt": "?", "image": f"{colour}.png", "max_tokens": 8, "equals": "a"})
    red, blue = source_answers(llava_source, file := write(tmp_path, *cases))
    assert red.text != blue.text
    red, blue = ask_cases(Artifact.open(llava_repository / "llava/int8"), file, SILENT)
    assert red.reply != blue.reply and red.prompt == "[image] ?"


def test_a_prompt_beyond_the_context_fails_only_its_own_case(tiny_repository, tmp_path):
    asked = {"max_tokens": 4, "not_contains": "Qwxyz"}
    file = write(tmp_path, asked | {"prompt": "a b " * 600}, asked | {"prompt": "Hi"})
    long, short = ask_cases(Artifact.open(tiny_repository / "tiny/int8"), file, SILENT)
    assert "400" in long.fault and not short.fault
