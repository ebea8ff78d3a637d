"""A call into a child process is type-checked, though the parent never imports its module."""

import subprocess
import sys

from modelkiln.source import jobs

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
