"""The child's side. It imports a job's module once, and on Linux forks for each job.

Importing torch and transformers takes longer than converting a small model. A fork pays for
that once, and still gives each job a process of its own.
"""

import importlib
import os
import pickle
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pipeline.workers.lifetime import end_with_parent
from serve.errors import KilnError

FORKS = sys.platform == "linux"

_replies: int | None = None


@dataclass
class Request:
    job: str
    arguments: tuple[Any, ...]
    environment: dict[str, str]
    directory: Path
    log: Path
    result: Path


def report_progress(done: float, total: float) -> None:
    """For a job to move its stage's bar. Does nothing outside a worker."""
    if _replies is not None:
        os.write(_replies, f"progress {done} {total}\n".encode())


def _finish(request: Request, kind: str, value: Any) -> NoReturn:
    status = 1
    try:
        request.result.write_bytes(pickle.dumps((kind, value)))
        status = 0
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _run(request: Request) -> None:
    try:
        module, _, name = request.job.partition(":")
        function = getattr(importlib.import_module(module), name)
        sys.stdout.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork() if FORKS else 0
        if not child:
            _finish(request, "returned", function(*request.arguments))
    except KilnError as error:
        _finish(request, "raised", error)
    except BaseException as error:
        try:
            traceback.print_exc()
        finally:
            _finish(request, "failed", f"{type(error).__name__}: {error}")
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.write(_replies or 1, f"exit {status}\n".encode())


def main() -> None:
    """The arguments are folders to put first on the module path."""
    global _replies
    end_with_parent()
    sys.path[:0] = sys.argv[1:]
    requests, _replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    # A library that asks a question must get no answer, not the next request.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    own_environment = dict(os.environ)
    while requests.peek(1):
        request: Request = pickle.load(requests)
        with request.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        for key in own_environment.keys() - request.environment.keys():
            os.environ.pop(key, None)
        os.environ.update(own_environment := request.environment)
        os.chdir(request.directory)
        _run(request)
