"""The host: a child process that runs jobs, one at a time. On Linux it is a fork server.

Importing torch and transformers takes longer than converting a small model. So the host imports
each job's module once, and then forks, which still gives every job a process of its own.

multiprocessing's forkserver cannot do this. Its children run the user's `__main__` again, which
breaks a script that calls `modelkiln.export` without a guard, and they get the user's module path.
A process has only one such server, with its imports fixed at the start, so there could be no
second version of transformers.

Pickled requests arrive on standard input. The replies are lines on standard output: any number of
`step LABEL` and `progress DONE TOTAL`, then `exit STATUS`. Each is one short write, so neither a
job's threads nor its sudden death can garble them. The job's result goes to a file for that reason.
"""

import errno
import gc
import importlib
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from modelkiln.stages import PACKAGE_FOLDERS
from modelkiln.stages.children.lifetime import end_with_parent
from modelkiln_serve.common.errors import KilnError, MachineError

_MACHINE_ERRNOS = {errno.EROFS, errno.EACCES, errno.EMFILE, errno.ENOMEM, errno.EIO}
_replies: int | None = None


@dataclass
class Request:
    """A function to call, its surroundings, and the files for its output and its result."""

    module: str
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    environment: dict[str, str]
    directory: Path
    log: Path
    result: Path
    forks: bool


def _reply(line: str) -> None:
    if _replies is not None:
        os.write(_replies, f"{line}\n".encode())


def report_progress(done: float, total: float) -> None:
    """Moves the progress bar of the job's stage. Does nothing outside a job's process."""
    _reply(f"progress {done} {total}")


def begin_step(label: str) -> None:
    """Ends the job's stage and begins another, whose progress is counted from zero."""
    _reply(f"step {label}")


def _save(request: Request, kind: str, value: Any) -> int:
    """Writes the job's outcome for the parent, and returns the exit status to use."""
    try:
        request.result.write_bytes(pickle.dumps((kind, value)))
    except Exception:
        return 1
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _save_error(request: Request, error: BaseException) -> int:
    """Saves an error as the outcome, telling apart the machine's, a library's and our own."""
    if isinstance(error, KilnError):
        return _save(request, "raised", error)
    with suppress(OSError):
        traceback.print_exception(error)
    if isinstance(error, ImportError):
        cause = f"{error}. A package is missing or broken here; install it, or modelkiln, again"
        return _save(request, "raised", MachineError(cause))
    if isinstance(error, OSError) and error.errno in _MACHINE_ERRNOS:
        return _save(request, "raised", MachineError(f"{error.filename}: {error.strerror}"))
    # Many errors, such as a bare `assert`, say nothing without their line.
    place = traceback.extract_tb(error.__traceback__)[-1]
    file, cause = Path(place.filename), f"{type(error).__name__}: {error}"
    if len(str(error).split()) < 4:
        cause = f"{cause.removesuffix(': ')}, in {file.name} at `{place.line}`"
    # A native library's RuntimeError has no frame of its own, so it only seems to come from our
    # code.
    ours = any(map(file.is_relative_to, PACKAGE_FOLDERS)) and type(error) is not RuntimeError
    return _save(request, "failed in our code" if ours else "failed", cause)


def _call(request: Request, function: Callable[..., Any]) -> NoReturn:
    status = 1
    try:
        status = _save(request, "returned", function(*request.args, **request.kwargs))
    except BaseException as error:
        status = _save_error(request, error)
    finally:
        os._exit(status)


def _import(module: str) -> ModuleType:
    """Imports a module with garbage collection off.

    While torch loads, the collector finds nothing and takes a fifth of the time.
    """
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _run(request: Request) -> int:
    """Runs a job and returns its exit status. Without a fork, the host itself exits with that."""
    try:
        function = getattr(_import(request.module), request.function)
        sys.stdout.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork() if request.forks else 0
    except BaseException as error:
        return _save_error(request, error)
    if not child:
        _call(request, function)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main() -> None:
    """Runs the jobs that arrive on standard input. Arguments go first on the module path."""
    global _replies
    end_with_parent()
    sys.path[:0] = sys.argv[1:]
    requests, _replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    # Point standard input at the null device, so that a library's prompt cannot read a request.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    own_environment = dict(os.environ)
    while requests.peek(1):
        request = pickle.load(requests)
        with request.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        for key in own_environment.keys() - request.environment.keys():
            os.environ.pop(key, None)
        os.environ.update(own_environment := request.environment)
        os.chdir(request.directory)
        _reply(f"exit {_run(request)}")
