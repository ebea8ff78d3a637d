"""Only a library's refusal is blamed on a model, and it shows its real cause."""

import errno
import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from modelkiln.source.weight_files import SourceError
from modelkiln.stages.children import JobRunner, blaming_input
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.common.sizes import format_size


def bare_assertion():
    assert json.loads("0"), ""


def missing_package():
    import a_package_that_is_not_installed  # noqa: F401


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def refused_allocation():
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


def our_own_bug():
    format_size(None)


def read_only_input():
    raise OSError(errno.EROFS, os.strerror(errno.EROFS), "input.lock")


@pytest.mark.parametrize(
    ("job", "kind", "cause"),
    [
        (bare_assertion, SourceError, r"AssertionError, in test_blame.py at `assert json.loads"),
        (missing_package, MachineError, "a_package_that_is_not_installed.*missing or broken here"),
        (crash, MachineError, "(?s)SIGSEGV.*no verdict on the model"),
        (refused_allocation, MachineError, "lack of memory"),
        (our_own_bug, MachineError, "(?s)modelkiln's own code.*no verdict on the model"),
        (read_only_input, MachineError, "input.lock: Read-only file system"),
    ],
)
def test_a_failed_job_is_blamed_on_its_cause(job, kind, cause, tmp_path):
    with pytest.raises(kind, match=cause), blaming_input(SourceError):
        JobRunner(tmp_path / "log").run(partial(job), "it", paths=[Path(__file__).parents[2]])
