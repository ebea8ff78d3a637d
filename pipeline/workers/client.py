"""The parent's side: run a job in a child, and turn whatever ends it into a message."""

import atexit
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.progress import Advance
from pipeline.workers.host import FORKS, Request
from pipeline.workers.lifetime import describe_exit, start_module, stop
from serve.errors import GateError, MachineError

_KILLED = -9
_TAIL_LINES = 12
_NEARLY_FULL = 2**20
_DISK_FULL_SIGNS = ("No space left", "Disk quota exceeded", "File too large")
# Jobs get local files only. Bars would fill the log.
_JOB_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

_idle_hosts: "defaultdict[tuple[Path, ...], list[subprocess.Popen[bytes]]]" = defaultdict(list)


class JobError(GateError):
    """A job crashed, hung, or raised something unexpected."""


@atexit.register
def stop_idle_hosts() -> None:
    for hosts in _idle_hosts.values():
        while hosts:
            _retire(hosts.pop())


def _retire(host: "subprocess.Popen[bytes]") -> None:
    stop(host)
    for pipe in filter(None, (host.stdin, host.stdout)):
        with suppress(OSError):
            pipe.close()


def _host(paths: tuple[Path, ...], reuse: bool) -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while reuse:
            if (host := _idle_hosts[paths].pop()).poll() is None:
                return host
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # OpenMP's threads spin while they wait, which is ruinous on a CI runner's shared cores.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    return start_module("pipeline.workers.host", *map(str, paths), env=environment, **pipes)


def log_tail(log: Path, start: int = 0, noise: str | None = None) -> str:
    """Its last lines after `start`, without those that hold `noise`."""
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2**16))
        text = file.read().decode(errors="replace")
    lines = [line for line in text.splitlines() if line.strip() and not (noise and noise in line)]
    return "\n".join(f"    {line[:300]}" for line in lines[-_TAIL_LINES:])


class Workers:
    """Runs jobs, named `module:function`, with their output in one log file."""

    def __init__(self, log: Path) -> None:
        self.log = log
        log.touch()

    def run(
        self,
        job: str,
        *arguments: Any,
        what: str,
        paths: Sequence[Path] = (),
        fresh: bool = False,
        timeout: float | None = None,
        advance: Advance | None = None,
    ) -> Any:
        """The job's result. `what` names it in errors.

        `paths` go first on the child's module path. A `fresh` child has imported nothing
        else, as suits a runtime that is being put to the test.
        """
        log_start = self.log.stat().st_size
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            environment = dict(os.environ) | _JOB_ENVIRONMENT
            result = Path(folder) / "result"
            request = Request(job, arguments, environment, Path.cwd(), self.log, result)
            status = _exchange(request, tuple(paths), FORKS and not fresh, timeout, advance)
            value: Any
            kind, value = pickle.loads(result.read_bytes()) if status == 0 else ("ended", None)
        if kind == "returned":
            return value
        if kind == "raised":
            raise value
        tail = log_tail(self.log, log_start)
        places = [self.log, *(path for path in arguments if isinstance(path, Path))]
        if any(sign in f"{value}{tail}" for sign in _DISK_FULL_SIGNS) or any(map(_full, places)):
            raise MachineError(f"{what} ran out of disk space; free some and run it again")
        if status == _KILLED or str(value).startswith("MemoryError"):
            raise MachineError(
                f"{what} was killed, most likely for lack of memory; close other programs or use "
                f"a larger machine (log: {self.log})"
            )
        if kind == "failed":
            raise JobError(f"{what} failed: {value[:1000]} (log: {self.log})")
        ending = f"gave no result in {timeout:g} s" if status is None else describe_exit(status)
        raise JobError(f"{what} {ending}; the end of {self.log}:\n{tail}")


def _full(path: Path) -> bool:
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    return shutil.disk_usage(existing).free < _NEARLY_FULL


def _exchange(
    request: Request,
    paths: tuple[Path, ...],
    reuse: bool,
    timeout: float | None,
    advance: Advance | None,
) -> int | None:
    """The job's exit status; None if it ran out of time."""
    host, healthy = _host(paths, reuse), False
    assert host.stdin and host.stdout
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        stop(host)

    alarm = threading.Timer(timeout or 0, expire)
    try:
        if timeout:
            alarm.start()
        with suppress(BrokenPipeError):
            host.stdin.write(pickle.dumps(request))
            host.stdin.flush()
        for line in host.stdout:
            kind, *values = line.split() or [b""]
            if kind == b"exit":
                healthy = True
                return int(values[0])
            if kind == b"progress" and advance:
                advance(float(values[0]), float(values[1]))
        return None if expired.is_set() else host.wait()
    finally:
        alarm.cancel()
        if healthy and reuse:
            _idle_hosts[paths].append(host)
        else:
            _retire(host)
