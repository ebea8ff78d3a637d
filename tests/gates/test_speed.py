import os
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

import modelkiln
from modelkiln.gates.probes.speed import LoadMeter
from tests.support.verdicts import assert_fails, gate_of, outcome


@pytest.mark.parametrize("repository", ["tiny_repository", "embedding_repository"])
def test_smoke_records_the_speed_and_where_it_was_measured(repository, request):
    for made in modelkiln.list_artifacts(request.getfixturevalue(repository)).artifacts:
        figures = made.figures("smoke")
        assert figures["tokens_per_second"] > 0 < figures["batch_tokens_per_second"]
        assert ("prefill_tokens_per_second" in figures) == (made.name == "tiny")
        assert figures["speed_device"] == "CPU" and figures["threads"] >= 1
        assert figures["under_load"] == ("under load" in (made.path / "README.md").read_text())
        assert "tokens a second" in (made.path / "README.md").read_text()


@pytest.mark.slow
def test_a_limit_that_no_machine_reaches_fails_and_one_that_any_does_passes(repository_copy):
    def smoked(limit):
        settings = {"gates.min_tokens_per_second": limit, "gates.skip": ["behaviour", "tasks"]}
        report = outcome(modelkiln.smoke, repository_copy / "tiny/Q8_0", settings=settings)
        return gate_of(report, "smoke")

    assert_fails(smoked(1e9), "under gates.min_tokens_per_second")
    assert smoked(1e-3).status == "passed"


def test_a_machine_with_a_busy_process_on_each_core_counts_as_busy():
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    cores = os.cpu_count()
    with ExitStack() as stack:
        for _ in range(cores):
            busy = stack.enter_context(subprocess.Popen(spin, stdout=subprocess.PIPE))
            stack.callback(busy.kill)
            busy.stdout.readline()
        meter = LoadMeter()
        time.sleep(0.3)
        assert meter.was_busy()


def test_idle_cores_do_not_count_as_busy(monkeypatch):
    def all_idle(percpu):
        return [SimpleNamespace(idle=time.monotonic())] * os.cpu_count()

    monkeypatch.setattr(psutil, "cpu_times", all_idle)
    meter = LoadMeter()
    time.sleep(0.1)
    assert not meter.was_busy()
