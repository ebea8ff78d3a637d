"""Kept versions, rollback, compare, and damage that stays local."""

import itertools
import shutil
import subprocess
import sys

import pytest

import modelkiln
from modelkiln_serve.model.manifest import GateResult
from modelkiln_serve.model.settings import Serving
from tests.support.artifacts import GGUF, MEASURED_GATES, add_artifact, contents
from tests.support.verdicts import cli, cli_json

NAME = "acme/bot:Q4_K_M"


def versions(root):
    return [made.digest for made in modelkiln.list_artifacts(root, versions=True).artifacts]


def add(root, seed, keep=1, **changes):
    return add_artifact(root, seed=seed, recipe={"keep": keep}, **changes).manifest.digest


@pytest.mark.parametrize("keep", [0, 1, 2])
def test_the_newest_versions_are_kept(keep, tmp_path):
    digests = [add(tmp_path, seed, keep) for seed in range(4)]
    assert versions(tmp_path) == digests[::-1][: keep + 1]


def test_a_repeat_pushes_out_no_version(tmp_path):
    first, second, _ = (add(tmp_path, seed) for seed in (1, 2, 2))
    assert versions(tmp_path) == [second, first]


def test_weights_count_in_the_digest_whatever_their_name(tmp_path):
    assert len({add(tmp_path, seed, entrypoint="modelkiln-demo.gguf") for seed in (1, 2)}) == 2


def test_rollback_restores_files_and_configs_and_undoes_itself(tmp_path):
    add(tmp_path, 1)
    before = contents(tmp_path)
    add(tmp_path, 2, serving=Serving(context=256, parallel=1))
    after = contents(tmp_path)
    assert before["llama-server.ini"] != after["llama-server.ini"]
    assert "Rolled back" in cli("rollback", tmp_path, "acme/bot").stdout
    assert contents(tmp_path) == before
    modelkiln.rollback(tmp_path, NAME)
    assert contents(tmp_path) == after


def test_rollback_refuses_a_version_that_is_absent_or_damaged(tmp_path):
    add(tmp_path, 1)
    with pytest.raises(modelkiln.InputError, match="no earlier version"):
        modelkiln.rollback(tmp_path, NAME)
    current = add(tmp_path, 2)
    next((tmp_path / ".modelkiln").rglob(GGUF)).write_bytes(b"cut")
    with pytest.raises(modelkiln.GateError, match="is damaged"):
        modelkiln.rollback(tmp_path, NAME)
    assert versions(tmp_path)[0] == current


def test_remove_frees_the_versions(tmp_path):
    *_, current = (add(tmp_path, seed, keep=2) for seed in range(3))
    modelkiln.remove(tmp_path, NAME, versions=True)
    assert versions(tmp_path) == [current]
    add(tmp_path, 9)
    modelkiln.remove(tmp_path, NAME)
    assert not list(tmp_path.rglob("*.gguf"))


KILLED = """
import os, sys
from pathlib import Path
import modelkiln
from tests.support.artifacts import add_artifact

verb, root, left = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
def count(event, arguments):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os._exit(9)
sys.addaudithook(count)
if verb == "rollback":
    modelkiln.rollback(root, "acme/bot")
else:
    add_artifact(root, seed=3)
"""


@pytest.mark.parametrize("verb", ["export", "rollback"])
@pytest.mark.slow
def test_a_kill_at_any_rename_loses_no_kept_version(verb, tmp_path):
    add(start := tmp_path / "start", 1)
    add(start, 2)
    states = []
    for renames in itertools.count():
        root = shutil.copytree(start, tmp_path / str(renames))
        code = subprocess.call([sys.executable, "-c", KILLED, verb, root, str(renames)])
        states.append(versions(root))
        modelkiln.rollback(root, NAME)  # It hashes the kept one.
        if code != 9:
            break
    assert code == 0 and states[0] == versions(start) != states[-1]
    assert states[-1][1] == states[0][0]
    assert all(state in (states[0], states[-1]) for state in states)


def with_cases(verdicts, answer):
    cases = [{"id": str(n), "line": n, "passed": ok} for n, ok in enumerate(verdicts, 2)]
    figures = {"cases": {"cases": cases}, "behaviour": {"answers": {"Why?": answer, "How?": "So."}}}
    more = (GateResult(gate=g, status="passed", message="", figures=f) for g, f in figures.items())
    return [*MEASURED_GATES, *more]


@pytest.mark.slow
def test_compare_shows_cases_won_and_lost_and_the_replies_that_differ(tmp_path):
    add(root := tmp_path / "models", 1, gates=with_cases([True, False, True], "Old."))
    add(root, 2, gates=with_cases([False, True, True], "<b>New</b> | it."))
    code, report = cli_json("compare", root, "acme/bot", "--html", page := tmp_path / "page.html")
    figures = report["comparison"]["figures"]
    assert (code, figures["cases_won"], figures["cases_lost"]) == (0, [None, [3]], [None, [2]])
    assert [item["prompt"] for item in report["comparison"]["differing"]] == ["Why?"]
    assert "Cases lost" in page.read_text() and "<b>New" not in page.read_text()
    assert "| Cases won |" in cli("compare", root, NAME, "--markdown").stdout
    folders = [made.path for made in modelkiln.list_artifacts(root, versions=True).artifacts]
    assert modelkiln.compare(*folders).comparison.figures["cases_won"] == [None, [2]]


def test_compare_says_that_a_checkpoint_is_no_artifact(tmp_path):
    (checkpoint := tmp_path / "checkpoint").mkdir()
    (checkpoint / "config.json").write_text("{}")
    folder = add_artifact(tmp_path / "models").folder
    for places in (checkpoint, folder), (folder, checkpoint):
        with pytest.raises(modelkiln.InputError, match="checkpoint is not an artifact's folder"):
            modelkiln.compare(*places)


def test_damaged_manifests_stop_only_their_own_artifacts(tmp_path):
    root = tmp_path / "models"
    for variant in ("Q4_0", "Q5_0", "Q6_K", "Q8_0"):
        add_artifact(root, variant)
    for variant in ("Q4_0", "Q5_0", "Q6_K"):
        (root / "acme/bot" / variant / "modelkiln.json").write_text("{")
    listed = modelkiln.list_artifacts(root).artifacts
    assert [made.verified for made in listed] == [False, False, False, True]
    assert "remove it" in listed[0].gates[0].message
    assert modelkiln.publish(root, tmp_path / "out", variant="Q8_0").ok
    modelkiln.remove(root, "acme/bot:Q4_0")
    add_artifact(root, "Q5_0")
    assert [a.verified for a in modelkiln.list_artifacts(root).artifacts] == [True, False, True]


def test_a_cut_config_is_rebuilt_and_kept(tmp_path):
    add_artifact(tmp_path, "int4")
    whole = (config := tmp_path / "config.json").read_bytes()
    config.write_bytes(whole[:40])
    add_artifact(tmp_path)
    assert config.read_bytes() == whole
    assert [file.read_bytes() for file in tmp_path.glob("*.damaged")] == [whole[:40]]
    config.write_text('{"mine": oops}')
    with pytest.raises(modelkiln.InputError, match="modelkiln repair"):
        add_artifact(tmp_path, "Q8_0")
    modelkiln.repair(tmp_path)
    assert config.read_bytes() == whole


def test_a_lost_manifest_is_named(repository_copy):
    (repository_copy / "tiny/Q8_0/modelkiln.json").unlink()
    with pytest.raises(modelkiln.GateError, match=r"modelkiln\.json is missing"):
        modelkiln.validate(repository_copy, settings={"gates.skip": ["tensors", "tokenizer"]})
