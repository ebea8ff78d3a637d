"""Runs a job in a child process, and turns whatever ends it into a result or an error."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from modelkiln.common.disks import is_disk_full
from modelkiln.common.progress import Advance, Begin
from modelkiln.stages.children.host import Request
from modelkiln.stages.children.lifetime import describe_exit, start_module, stop
from modelkiln_serve.common.errors import GateError, KilnError, MachineError
from modelkiln_serve.common.telemetry import TELEMETRY_OFF

R = TypeVar("R")
_FORKS = sys.platform == "linux"
_KILLED = -9
_TAIL_LINES = 12
_OUT_OF_MEMORY_SIGNS = ("MemoryError", "can't allocate memory", "std::bad_alloc")
_DISK_FULL_SIGNS = ("No space left", "Disk quota exceeded", "File too large")
# Bars would fill the log, and a debugger's backtrace would push a crash's cause out of its end.
_JOB_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "GGML_NO_BACKTRACE": "1",
}
# Importing optimum asks torch for CUDA. Unless NVML answers that, CUDA cannot start after a fork.
_JOB_ENVIRONMENT |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# OpenMP's usual long spin is ruinous on shared cores, and no spin at all on small steps.
_HOST_DEFAULTS = {"GOMP_SPINCOUNT": "10000", "OPENBLAS_THREAD_TIMEOUT": "4"}


class JobError(GateError):
    """A job crashed, hung, or raised something unexpected."""


class LibraryError(JobError):
    """A library raised an error on the job's input.

    Only this may be blamed on a model that is being read or converted. A crash or a hang may be
    the machine's doing.
    """


class _Host:
    """The parent's end of a process that runs `host.py`, with `paths` first on its module path."""

    def __init__(self, paths: tuple[Path, ...]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        env = _HOST_DEFAULTS | os.environ
        self.process = start_module(Request.__module__, *map(str, paths), env=env, **pipes)

    def run(
        self, request: Request, timeout: float | None, advance: Advance | None, begin: Begin | None
    ) -> int | None:
        """Runs a job and returns its exit status, or None if it was silent for `timeout` s."""
        assert self.process.stdin
        try:
            with suppress(BrokenPipeError):
                self.process.stdin.write(pickle.dumps(request))
                self.process.stdin.flush()
            while line := self._read_line(timeout):
                match line.decode(errors="replace").split():
                    case ["exit", status]:
                        return int(status)
                    case ["step", *label] if begin:
                        advance = begin(" ".join(label))
                    case ["progress", done, total] if advance:
                        advance(float(done), float(total))
            return self.process.wait()
        except Empty:
            stop(self.process)
            return None
        except BaseException:
            stop(self.process)
            raise

    def _read_line(self, timeout: float | None) -> bytes:
        """Reads one reply, or raises Empty. It takes a thread, since Windows cannot poll a pipe."""
        replies, result = self.process.stdout, SimpleQueue[bytes]()
        assert replies
        threading.Thread(target=lambda: result.put(replies.readline()), daemon=True).start()
        return result.get(timeout=timeout)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def stop(self) -> None:
        """Ends the host and all that it started, and closes its pipes."""
        with suppress(OSError), self.process:
            stop(self.process)


_idle_hosts: defaultdict[tuple[Path, ...], list[_Host]] = defaultdict(list)


@atexit.register
def stop_idle_hosts() -> None:
    for hosts in _idle_hosts.values():
        while hosts:
            hosts.pop().stop()


def _idle_or_new_host(paths: tuple[Path, ...]) -> _Host:
    with suppress(IndexError):
        while True:
            if (host := _idle_hosts[paths].pop()).alive:
                return host
    return _Host(paths)


@contextmanager
def _host(paths: tuple[Path, ...], shared: bool) -> Iterator[_Host]:
    """Lends a host to one job. A shared one is kept afterwards, with all that it has imported."""
    host = _idle_or_new_host(paths) if shared else _Host(paths)
    try:
        yield host
    finally:
        if shared and host.alive:
            _idle_hosts[paths].append(host)
        else:
            host.stop()


@contextmanager
def blaming_input(kind: type[KilnError], context: str = "") -> Iterator[None]:
    """Reports a library's error in a job as `kind`, and a crash or a hang as the machine's."""
    try:
        yield
    except LibraryError as error:
        raise kind(f"{context}{error}") from error
    except JobError as error:
        raise MachineError(f"{error}\nThis is no verdict on the model.") from error


def log_tail(log: Path, noise: str | None = None) -> str:
    """Returns a log's last lines, indented, without those that hold `noise`."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2**16))
        text = file.read().decode(errors="replace")
    lines = [line for line in text.splitlines() if line.strip() and not (noise and noise in line)]
    return "\n".join(f"    {line[:300]}" for line in lines[-_TAIL_LINES:])


class JobRunner:
    """Runs jobs, and gathers their output in one log."""

    def __init__(self, log: Path) -> None:
        self.log = log
        log.touch()

    def run(
        self,
        job: "partial[R]",
        what: str,
        *,
        paths: Sequence[Path] = (),
        fresh: bool = False,
        timeout: float | None = None,
        advance: Advance | None = None,
        begin: Begin | None = None,
    ) -> R:
        """Runs a job in a child and returns its result. `what` names it in errors.

        `paths` go first on the child's module path. A `fresh` child has imported nothing
        else, as suits a runtime that is being put to the test. Each report of progress restarts
        the `timeout`, since a job that is getting on has not hung.
        """
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            environment, forks = os.environ | TELEMETRY_OFF | _JOB_ENVIRONMENT, _FORKS and not fresh
            log, result = Path(folder) / "log", Path(folder) / "result"
            log.touch()
            name = job.func.__module__, job.func.__name__
            call = job.args, job.keywords
            request = Request(*name, *call, environment, Path.cwd(), log, result, forks)
            try:
                with _host(tuple(paths), shared=forks) as host:
                    status = host.run(request, timeout, advance, begin)
            finally:
                with suppress(OSError), self.log.open("ab") as whole:
                    whole.write(log.read_bytes())
            tail = log_tail(log)
            value: Any
            kind, value = pickle.loads(result.read_bytes()) if status == 0 else ("ended", None)
        if kind == "returned":
            return cast(R, value)
        if kind == "raised":
            raise value
        # Jobs write only to the cache and the temporary folder; an input's disk may well be full.
        places = self.log, Path(tempfile.gettempdir())
        if any(sign in f"{value}{tail}" for sign in _DISK_FULL_SIGNS) or any(
            map(is_disk_full, places)
        ):
            raise MachineError(f"{what} ran out of disk space; free some and run it again")
        if status == _KILLED or any(sign in str(value) for sign in _OUT_OF_MEMORY_SIGNS):
            raise MachineError(
                f"{what} was killed, most likely for lack of memory; close other programs or use "
                f"a larger machine (log: {self.log})"
            )
        if kind == "failed":
            raise LibraryError(f"{what} failed: {value[:1000]} (log: {self.log})")
        if kind == "failed in our code":
            raise JobError(
                f"{what} failed in modelkiln's own code: {value[:1000]} (log: {self.log})"
            )
        ending = f"gave no result in {timeout:g} s" if status is None else describe_exit(status)
        raise JobError(f"{what} {ending}; the end of {self.log}:\n{tail}")
