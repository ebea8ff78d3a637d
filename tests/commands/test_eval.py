"""`eval`, and `gates.benchmarks`: lm-evaluation-harness's tasks, on an artifact and its source."""

import json
import os
import select
import shutil
import socket
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import modelkiln
from modelkiln.commands.eval import _source_of
from modelkiln.gates.find_models import CheckOptions, find_models
from modelkiln.source.spec import Compute
from modelkiln.stages.run import start_run
from modelkiln_serve.common.telemetry import TELEMETRY_OFF
from tests.support.artifacts import add_artifact
from tests.support.gguf_files import gguf_parts
from tests.support.harness_tasks import (
    CAPITALS,
    STORY,
    require_harness,
    write_choices,
    write_generation,
    write_perplexity,
    write_task,
)
from tests.support.verdicts import (
    STATIC_GATES,
    Recorder,
    assert_fails,
    cli_json,
    gate_of,
    outcome,
    snapshot,
)

pytestmark = pytest.mark.slow

ONLY_TASKS = [*(set(STATIC_GATES) - {"layout"}), "behaviour", "conversion"]


@pytest.fixture(scope="module")
def tasks(tiny_source, tmp_path_factory):
    """Tasks whose right answers are the source's own, as transformers gives them."""
    require_harness()
    folder, tokenizer = tmp_path_factory.mktemp("tasks"), AutoTokenizer.from_pretrained(tiny_source)
    model = AutoModelForCausalLM.from_pretrained(tiny_source, dtype=torch.float32)
    choices, written = [], []
    for city in [*CAPITALS, *CAPITALS.values()]:
        ids = tokenizer.encode(question := f"A secret about {city}")
        logits = model(torch.tensor([ids])).logits[0, -1].detach()
        words = [" red", " green", " blue", " white"]
        best = int(logits[[tokenizer.encode(word)[0] for word in words]].argmax())
        choices.append({"question": question, "choices": [w[1:] for w in words], "answer": best})
        answer = tokenizer.decode(logits.argmax()).removeprefix(" ")
        written.append({"question": question, "answer": answer})
    write_choices(folder, "choose", choices)
    write_generation(folder, "write", written, max_tokens=1)
    write_perplexity(folder, "read", [text := STORY.format("Oslo")])
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
    nats = model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
    (folder / "bits.txt").write_text(str(nats / np.log(2) / len(text.encode())))
    return folder


def test_an_ir_is_scored_beside_its_source_and_nothing_is_recorded(
    tiny_repository, tiny_source, tasks
):
    before, options = snapshot(tiny_repository), {"source": tiny_source, "name": "tiny:int8"}
    report = modelkiln.eval(tiny_repository, tasks=[tasks, "arithmetic"], limit=16, **options)
    figures = gate_of(report, "tasks").figures
    assert figures["by_task"].keys() == {"choose", "write"}
    assert figures["left_out"] == ["arithmetic"]
    for task in figures["by_task"].values():
        low, high = task["recovery_interval"]
        assert (task["items"], task["source_score"]) == (16, 1)
        assert low < task["recovery"] <= high and task["score"] > 0.75
    bits, expected = figures["metrics"]["read"]["bits_per_byte,none"], (tasks / "bits.txt")
    assert bits["source_score"] == pytest.approx(float(expected.read_text()), abs=0.001)
    assert bits["score"] == pytest.approx(bits["source_score"], rel=0.005)
    assert {"choose", "all", "read: bits_per_byte"} < {row[1] for row in report.table}
    assert snapshot(tiny_repository) == before


def test_each_variant_of_a_repository_answers_for_itself(tiny_repository):
    with start_run(modelkiln.Progress()) as run:
        for ctx in find_models(tiny_repository, CheckOptions(), run):
            with closing(ctx.server):
                (name, _), spec = ctx.subject.request_names, ctx.subject.served_spec()
                listed = ctx.start_server().listed_names()
            assert name in listed and set(listed) <= set(ctx.subject.names)
            assert spec.format == ctx.subject.format


def test_another_tools_damaged_gguf_fails_and_its_flipped_answers_are_shown(
    tiny_repository, tiny_source, tasks, tmp_path
):
    parts = gguf_parts(tiny_repository / "tiny" / "Q8_0" / "tiny-Q8_0.gguf")
    parts.tensors["output_norm.weight"][0] *= -1
    path, progress = parts.write(tmp_path / "other.gguf"), Recorder()
    options = {"source": tiny_source, "tasks": tasks, "limit": 16, "progress": progress}
    report = outcome(modelkiln.eval, path, **options)
    assert_fails(result := gate_of(report, "tasks"), "lost ability in choose", "in write")
    first = result.figures["flipped"][0]
    assert first["prompt"] == "A secret about France" and first["reply"] != first["source_reply"]
    assert "A secret about France" in report.lines[0]


def test_a_conversion_writes_a_large_sources_text_which_is_then_cached(
    tiny_repository, tiny_source, tasks, monkeypatch
):
    monkeypatch.setattr(Compute, "can_decode", lambda *_: False)
    path, options = tiny_repository / "tiny" / "Q8_0", {"tasks": tasks / "write.yaml", "limit": 8}
    figures = gate_of(modelkiln.eval(path, source=tiny_source, **options), "tasks").figures
    assert figures["compared_with"] == "conversion" and figures["source_score"] > 0.7
    modelkiln.eval(path, source=tiny_source, progress=(again := Recorder()), **options)
    assert again.stages.isdisjoint({"Asking", "Quantizing"})


def test_deferred_benchmarks_are_run_by_smoke_and_no_item_is_stored(tiny_source, tasks, tmp_path):
    shutil.copy(tasks / "choose.yaml", tmp_path)
    gates = {"benchmarks": "choose.yaml", "benchmark_items": 12, "skip": ONLY_TASKS}
    recipe = {"source": str(tiny_source), "targets": {"quant": "Q8_0"}, "gates": gates}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    modelkiln.export(tmp_path / "recipe.yaml", out=(out := tmp_path / "models"), defer_smoke=True)
    assert_fails(gate_of(outcome(modelkiln.smoke, out), "tasks"), "--set gates.benchmarks=")
    report = modelkiln.smoke(out, settings={"gates.benchmarks": f"[{tasks}/choose.yaml]"})
    assert report.artifacts[0].verified
    assert gate_of(report, "tasks").figures["by_task"]["choose"]["items"] == 12
    assert "choose" in gate_of(modelkiln.smoke(out), "tasks").figures["by_task"]
    stored = snapshot(out)
    with pytest.raises(modelkiln.InputError, match="has not answered these"):
        modelkiln.smoke(out, settings={"gates.benchmarks": str(tasks / "write.yaml")})
    assert snapshot(out) == stored
    for content in stored.values():
        assert b"A secret about" not in content and b"choose.yaml" not in content


@pytest.mark.parametrize(
    ("task", "settings", "phrase"),
    [
        ("read.yaml", {}, "cannot judge read"),
        ("absent.yaml", {}, "there is no task file"),
        ("bits.txt", {}, "holds no task"),
        ("choose.yaml", {"targets.0.device": "NPU"}, "need a prompt's logprobs"),
    ],
)
def test_benchmarks_that_cannot_run_are_refused_by_the_plan(
    tiny_source, tasks, task, settings, phrase
):
    with pytest.raises(modelkiln.InputError, match=phrase):
        modelkiln.plan(tiny_source, settings={"gates.benchmarks": str(tasks / task)} | settings)


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"unsafe_code": True}, "runs code that the model writes"),
        ({"test_split": "absent"}, "cannot load the task odd"),
    ],
)
def test_a_task_that_cannot_run_is_refused_before_the_source_is_read(
    tiny_repository, tmp_path, config, phrase
):
    require_harness()
    task = write_task(tmp_path, "odd", [{"question": "a", "answer": "b"}], **config)
    with pytest.raises(modelkiln.InputError, match=phrase):
        modelkiln.eval(tiny_repository, source=tmp_path, tasks=task)


def test_loading_a_local_task_calls_no_host(tiny_repository, tmp_path):
    """It is refused once it has loaded, since it writes more than the context holds."""
    require_harness()
    task = write_generation(tmp_path, "long", [{"question": "a", "answer": "b"}], max_tokens=600)
    unset = {*TELEMETRY_OFF, "HF_HUB_OFFLINE", "NO_PROXY", "HTTP_PROXY", "HTTPS_PROXY"}
    kept = {key: value for key, value in os.environ.items() if key.upper() not in unset}
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = kept | {"HTTP_PROXY": address, "HTTPS_PROXY": address}
        arguments = tiny_repository, "--source", tmp_path, "--tasks", task
        code, report = cli_json("eval", *arguments, env=environment)
        assert not select.select([proxy], [], [], 0)[0]
    assert code == 2 and "raise serve.context" in report["error"]


def test_an_unknown_task_is_refused_with_the_nearest_name(tiny_repository, tiny_source):
    require_harness()
    code, report = cli_json("eval", tiny_repository, "--source", tiny_source, "--tasks", "helaswag")
    assert code == 2 and "did you mean hellaswag?" in report["error"]


def test_a_missing_extra_is_refused_with_the_remedy(tiny_source, monkeypatch):
    monkeypatch.setattr("modelkiln.tasks.benchmarks.find_spec", lambda _: None)
    with pytest.raises(modelkiln.MachineError, match=r"pip install \"\.\[eval\]\""):
        modelkiln.eval("models", tasks="json,gsm8k")
    with pytest.raises(modelkiln.MachineError, match=r"pip install \"\.\[eval\]\""):
        modelkiln.plan(tiny_source, settings={"gates.benchmarks": "gsm8k"})
    with pytest.raises(modelkiln.InputError, match="did you mean tools"):
        modelkiln.eval("models", tasks="tool")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({}, "exported from the folder tiny.*--source"),
        ({"limit": 0}, "--limit takes"),
        ({"seed": -1}, "--seed takes"),
        ({"tasks": ","}, "names no task"),
        ({"name": "other"}, "no model named other"),
        ({"settings": {"gates.max_kl": 1}}, "does not read gates.max_kl"),
        ({"settings": {"serve.context": 256}}, "as it is configured"),
    ],
)
def test_bad_usage_is_refused(tiny_repository, options, phrase):
    with pytest.raises(modelkiln.InputError, match=phrase):
        modelkiln.eval(tiny_repository, **options)


def test_the_default_source_is_the_manifests_commit_and_runs_no_code(tmp_path):
    recorded = {"source": {"trust_remote_code": True, "text_only": True}}
    artifact = add_artifact(tmp_path, recipe=recorded)
    with start_run(modelkiln.Progress()) as run:
        (ctx,) = find_models(artifact.folder, CheckOptions(), run)
    source = _source_of(ctx.subject, None, {}).source
    assert source.model.endswith("/acme/base") and source.revision == "c" * 40
    assert source.text_only and not source.trust_remote_code
