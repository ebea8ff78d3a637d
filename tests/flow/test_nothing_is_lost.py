"""Kills, full disks, failed gates and rival exports leave the repository valid."""

import json
import math
import os
import signal
import subprocess
import time
import uuid
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import pytest

import modelkiln
from modelkiln.stages.cache import cache_dir
from modelkiln.stages.cache.pruning import TOOLCHAINS
from modelkiln.stages.children import JobError, JobRunner
from tests.support.disks import fill, mounted
from tests.support.tiny import edit_weights
from tests.support.verdicts import COMMAND, NO_BEHAVIOUR, snapshot

pytestmark = pytest.mark.slow

STAGES = ["Describing", "Converting", "Quantizing", "Gate tensors", "Gate quality", "Gate smoke"]
QUICK = ["--set", "gates.skip=[behaviour,tasks]"]


def survivors(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.environ().get("MARK") == mark else []
    return found


def export_until(stage, signal_number, source, root, *options):
    """Signals the command alone, as `kill` does, and waits for all that it started to end."""
    mark = uuid.uuid4().hex
    command = [*COMMAND, "export", source, *QUICK, "--quant", "Q8_0", "--out", root, *options]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    # A shell starts its background jobs with Ctrl-C ignored, and a child would inherit that.
    streams["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=os.environ | {"MARK": mark}, **streams) as process:
        assert any(line.startswith(stage) for line in process.stderr), f"no stage {stage}"
        time.sleep(1 if stage == "Gate smoke" else 0.05)
        process.send_signal(signal_number)
        rest = process.stderr.read()
    _, alive = psutil.wait_procs(survivors(mark), timeout=60)
    assert not [process.cmdline() for process in alive if process.status() != "zombie"]
    return process.returncode, rest


def test_a_kill_at_every_stage_and_the_next_run_resumes(source_copy, repository_copy):
    # A source that the cache has not seen goes through every stage.
    (source_copy / "README.md").write_text(uuid.uuid4().hex)
    edit_weights(source_copy, lambda tensors: tensors["model.norm.weight"].uniform_(0.9, 1.1))
    before = snapshot(repository_copy)
    for stage in STAGES:
        code, _ = export_until(stage, signal.SIGKILL, source_copy, repository_copy)
        assert code in (-signal.SIGKILL, 0)
        assert snapshot(repository_copy) == before or modelkiln.validate(repository_copy).ok
    options = {"quant": "Q8_0", "out": repository_copy, "settings": NO_BEHAVIOUR}
    (made,) = modelkiln.export(source_copy, **options).artifacts
    assert made.verified and {"weights", "gate tensors", "gate quality"} <= set(made.reused)
    assert modelkiln.validate(repository_copy).ok
    assert not list((repository_copy / ".modelkiln" / "staging").iterdir())


@pytest.mark.parametrize(
    ("stage", "number"), [("Converting", signal.SIGINT), ("Gate quality", signal.SIGTERM)]
)
def test_an_interruption_cleans_up(stage, number, tiny_source, repository_copy):
    before = snapshot(repository_copy)
    code, said = export_until(stage, number, tiny_source, repository_copy, "--no-reuse")
    assert code == 130
    assert "Traceback" not in said
    assert snapshot(repository_copy) == before
    assert not list((repository_copy / ".modelkiln" / "staging").iterdir())


def test_a_failed_export_keeps_the_good_artifact_and_its_own_report(tiny_source, repository_copy):
    before = snapshot(repository_copy)
    with pytest.raises(modelkiln.GateError) as caught:
        modelkiln.export(
            tiny_source,
            quant="Q8_0",
            out=repository_copy,
            settings=NO_BEHAVIOUR | {"gates.max_kl": 1e-9},
            reuse=False,
        )
    kept = caught.value.report.artifacts[0].kept
    assert str(kept) in str(caught.value)
    assert json.loads((kept / "report.json").read_text())["ok"] is False
    assert "blk.0.attn_q.weight" in (kept / "log.txt").read_text()
    assert snapshot(repository_copy) == before


def test_three_exports_at_once(tiny_source, tmp_path):
    command = [*COMMAND, "export", tiny_source, *QUICK, "--out", tmp_path, "--quant"]
    rivals = [subprocess.Popen([*command, quant]) for quant in ("Q8_0", "Q8_0", "Q5_0")]
    assert [rival.wait() for rival in rivals] == [0, 0, 0]
    assert [a.variant for a in modelkiln.validate(tmp_path).artifacts] == ["Q5_0", "Q8_0"]


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path / "disk", "160m") as disk:
        yield disk


class FillingTheDisk(modelkiln.Progress):
    def __init__(self, disk, label):
        self.disk, self.label = disk, label

    @contextmanager
    def stage(self, label):
        if label.startswith(self.label):
            fill(self.disk)
        yield lambda done, total: None


def test_a_disk_that_fills(tiny_source, small_disk, monkeypatch):
    (small_disk / "cache").mkdir()
    for name in TOOLCHAINS:
        (small_disk / "cache" / name).symlink_to(cache_dir() / name)
    monkeypatch.setenv("MODELKILN_CACHE", str(small_disk / "cache"))

    def export(**options):
        options = {"quant": "Q8_0", "settings": NO_BEHAVIOUR} | options
        return modelkiln.export(tiny_source, out=small_disk / "models", **options)

    export()
    before = snapshot(small_disk / "models")
    for quant, stage in [
        ("Q8_0", "Reading"),
        ("Q8_0", "Converting"),
        ("Q8_0", "Quantizing"),
        ("Q8_0", "Gate smoke"),
        ("int8", "Compressing"),
    ]:
        with pytest.raises(modelkiln.MachineError, match="space"):
            export(quant=quant, reuse=False, progress=FillingTheDisk(small_disk, stage))
        assert snapshot(small_disk / "models") == before
        (small_disk / "filler").unlink()
    assert export().ok


@pytest.mark.parametrize(
    ("job", "error", "phrase"),
    [
        (partial(os.abort), JobError, "SIGABRT"),
        (partial(signal.raise_signal, 9), modelkiln.MachineError, "lack of memory"),
        (partial(time.sleep, 600), JobError, "no result in 5 s"),
        (partial(math.sqrt, -1), JobError, "ValueError"),
        (partial(input), JobError, "EOFError"),
    ],
)
def test_whatever_ends_a_job_becomes_a_message(job, error, phrase, tmp_path):
    workers = JobRunner(tmp_path / "log")
    with pytest.raises(error, match=phrase):
        workers.run(job, "the job", fresh=True, timeout=5 if job.func is time.sleep else 600)
    assert workers.run(partial(math.sqrt, 4), "the next job", fresh=True) == 2
