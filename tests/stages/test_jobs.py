"""A call into a child process is type-checked, though the parent never imports its module."""

import subprocess
import sys

import pytest

from modelkiln.common.progress import SILENT
from modelkiln.source import jobs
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


def test_mypy_refuses_a_wrong_call_into_a_child(pytestconfig, tmp_path):
    (file := tmp_path / "wrong.py").write_text(WRONG_CALL)
    command = [sys.executable, "-m", "mypy", file]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "Too few arguments" in done.stdout
    assert 'incompatible type "str"; expected "Path"' in done.stdout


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
