"""The two servers as child processes on loopback, with the same cache size and threads."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.model.spec import ModelSpec


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def memory_bytes(self) -> int:
        """Resident memory of all its processes. Pages that they share count for each."""
        return sum(one.rss for one in self._memories())

    def allocated_bytes(self) -> int:
        """Resident memory without mapped files, whose pages the system can take back."""
        return sum(one.rss - getattr(one, "shared", 0) for one in self._memories())

    def _memories(self) -> list[Any]:
        process = psutil.Process(self.pid)
        return [one.memory_info() for one in [process, *process.children(recursive=True)]]


@contextmanager
def modelkiln(spec: ModelSpec, *settings: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "modelkiln_serve", str(spec.path), "--name", "bench"]
    command += ["--exit-with-parent"]
    sizes = (f"context={spec.serving.context}", f"parallel={spec.serving.parallel}")
    for setting in (*sizes, *settings):
        command += ["--set", setting]
    with _running(command, "/v2/health/ready") as server:
        yield server


@contextmanager
def llama_server(program: str, spec: ModelSpec, *flags: str) -> Iterator[Server]:
    context, parallel = spec.serving.context, spec.serving.parallel
    command = [program, "-m", str(spec.path), "--host", "127.0.0.1", "-t", str(usable_cores())]
    command += ["-c", str(context * parallel), "-np", str(parallel), *flags]
    with _running(command, "/health") as server:
        yield server


@contextmanager
def _running(command: list[str], health: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--port", str(port)], stdin=subprocess.PIPE, stdout=log, stderr=log
        )
        try:
            deadline = time.monotonic() + 120
            while not _answers(f"http://127.0.0.1:{port}{health}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start: {log.read()[-2000:]!r}")
                time.sleep(0.2)
            yield Server(port, process.pid)
        finally:
            process.terminate()
            process.communicate()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).status_code == 200
    return False
