"""Jobs are type-checked, get a process each, report progress, and are timed out."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from modelkiln.common.progress import SILENT
from modelkiln.source import jobs
from modelkiln.stages.children import JobError, JobRunner, begin_step, report_progress
from modelkiln.stages.run import start_run

WRONG_CALL = """
from modelkiln.stages.run import Run
from modelkiln.source import jobs

def call(run: Run) -> None:
    run.job(jobs.describe_model.describe_model, "describing")("not a path")
"""


def test_a_job_is_only_a_name_until_it_is_called():
    job = jobs.unpickle.to_safetensors
    assert (job.__module__, job.__name__) == ("modelkiln.source.unpickle", "to_safetensors")


@pytest.mark.slow
def test_mypy_refuses_a_wrong_call_into_a_child(pytestconfig, tmp_path):
    (file := tmp_path / "wrong.py").write_text(WRONG_CALL)
    command = [sys.executable, "-m", "mypy", file]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "Too few arguments" in done.stdout
    assert 'incompatible type "str"; expected "Path"' in done.stdout


@pytest.fixture
def run_job(tmp_path):
    """Runs a function of this module as a job."""
    return partial(JobRunner(tmp_path / "log").run, what="it", paths=[Path(__file__).parents[2]])


def process_ids():
    return os.getpid(), os.getppid()


def two_steps():
    report_progress(1, 2)
    begin_step("The second step")
    report_progress(0.5, 3)
    print("exit 1")
    return bytes(10**6)


def meet(own, other):
    own.touch()
    while not other.exists():
        time.sleep(0.01)
    return own


def get_on_slowly():
    for done in range(12):
        time.sleep(0.2)
        report_progress(done, 12)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_jobs_are_forks_of_one_host_which_outlives_a_crash(run_job):
    job, host = run_job(partial(process_ids))
    with pytest.raises(JobError, match="SIGABRT"):
        run_job(partial(os.abort))
    next_job, next_host = run_job(partial(process_ids))
    assert job != next_job and host == next_host != os.getpid()


@pytest.mark.parametrize("fresh", [False, True])
def test_steps_and_progress_arrive_in_order_and_output_goes_to_the_log(fresh, run_job, tmp_path):
    def stage(label):
        return lambda *progress: seen.append((label, *progress))

    seen = []
    result = run_job(partial(two_steps), fresh=fresh, advance=stage("first"), begin=stage)
    assert result == bytes(10**6)
    assert seen == [("first", 1, 2), ("The second step", 0.5, 3)]
    assert (tmp_path / "log").read_text() == "exit 1\n"


def test_two_threads_run_their_jobs_at_once(run_job, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    with ThreadPoolExecutor(2) as pool:
        both = pool.map(partial(run_job, timeout=120), [partial(meet, a, b), partial(meet, b, a)])
    assert list(both) == [a, b]


def test_only_a_silent_job_runs_out_of_time(run_job):
    run_job(partial(process_ids))  # The host's own start would count too.
    run_job(partial(get_on_slowly), timeout=2)
    with pytest.raises(JobError, match=r"no result in 0\.1 s"):
        run_job(partial(time.sleep, 600), timeout=0.1)
    assert run_job(partial(abs, -1)) == 1


ON_A_GPU_MACHINE = """
import torch

torch.cuda._raw_device_count_nvml = lambda: 1
import modelkiln.formats.openvino.exporter


def state():
    return torch.cuda.is_available(), torch.cuda._is_in_bad_fork()
"""


@pytest.mark.slow
def test_cuda_can_start_in_a_job_after_the_converters_were_imported(tmp_path):
    import torch

    if not torch.version.cuda:
        pytest.skip("this torch was built without CUDA")
    (tmp_path / "on_a_gpu_machine.py").write_text(ON_A_GPU_MACHINE)

    def state():
        """Only its name is sent to the child."""

    state.__module__ = "on_a_gpu_machine"
    with start_run(SILENT) as run:
        assert run.job(state, "asking torch", paths=[tmp_path])() == (True, False)
