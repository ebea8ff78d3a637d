"""Starts a server as a child, waits until it is ready, and always ends it."""

import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from modelkiln.common.disks import is_disk_full
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.stages.children.client import log_tail
from modelkiln.stages.children.lifetime import describe_exit, start_module, stop
from modelkiln_serve.common.errors import MachineError

_POLL_SECONDS = 0.1
_OUR_POLLING = " INFO GET /"
_GRACE_SECONDS = 15
_HEALTH_ROUTES = ("/v2/health/ready", "/health", "/v1/models", "/v3/models")
_LOOPBACK = "127.0.0.1"


class _Child:
    """A server's process, with its log and the deadline for becoming ready."""

    def __init__(self, process: "subprocess.Popen[bytes]", log: Path, timeout: float) -> None:
        self.process, self.log, self.timeout = process, log, timeout
        self._deadline = time.monotonic() + timeout

    def exit_details(self) -> str:
        code = self.process.poll()
        ending = "" if code is None else f"\nThe server {describe_exit(code)}."
        return f"{ending}\nThe end of its log:\n{log_tail(self.log, noise=_OUR_POLLING)}"

    def wait_until(self, ready: Callable[[], object]) -> None:
        while not ready():
            if self.process.poll() is not None:
                if is_disk_full(self.log):
                    raise MachineError(f"no disk space is left for the server's log {self.log}")
                raise ProbeError(f"the server ended before it was ready{self.exit_details()}")
            if time.monotonic() > self._deadline:
                raise ProbeError(
                    f"the server was not ready in {self.timeout:g} s{self.exit_details()}"
                )
            time.sleep(_POLL_SECONDS)

    @contextmanager
    def client(self, port: int) -> Iterator[Server]:
        server = Server(f"http://{_LOOPBACK}:{port}", self.timeout, exit_details=self.exit_details)
        with server.http:
            yield server


@contextmanager
def _started(
    module: str, arguments: list[str], logs: Path, timeout: float, cwd: Path | None, grace: float
) -> Iterator[_Child]:
    with tempfile.NamedTemporaryFile(
        dir=logs, prefix="server-", suffix=".txt", delete=False
    ) as log:
        streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        process = start_module(module, *arguments, cwd=cwd, **streams)
    with process:
        try:
            yield _Child(process, Path(log.name), timeout)
        finally:
            stop(process, grace)


def _states(server: Server) -> list[dict[str, Any]]:
    models = server.get_json("/v1/config").values()
    return [s for m in models if isinstance(m, dict) for s in m.get("model_version_status", [])]


@contextmanager
def bundled_server(
    path: Path, arguments: list[str], logs: Path, timeout: float
) -> Iterator[Server]:
    """Starts the bundled server on a free loopback port, and yields a client once it is ready."""
    port_file = Path(tempfile.mkdtemp(dir=logs)) / "port"
    arguments = [str(path), "--port", "0", "--port-file", str(port_file), *arguments]
    with _started(
        "modelkiln_serve.__main__", [*arguments, "--exit-with-parent"], logs, timeout, None, 0
    ) as child:
        child.wait_until(port_file.exists)
        with child.client(int(port_file.read_text())) as server:

            def ready() -> object:
                for status in (state["status"] for state in _states(server)):
                    if status["error_code"] != "OK":
                        cause = status["error_message"]
                        raise ProbeError(f"the model did not load: {cause}{child.exit_details()}")
                return server.get(_HEALTH_ROUTES[0])

            child.wait_until(ready)
            yield server


class SharedServer:
    """The bundled server that one model's gates share. It restarts only if its settings change."""

    def __init__(self) -> None:
        self._running = ExitStack()
        self._server: Server | None = None
        self._arguments: list[str] = []

    def get(self, path: Path, arguments: list[str], logs: Path, timeout: float) -> Server:
        if not self._server or arguments != self._arguments:
            self.close()
            self._arguments = arguments
            starting = bundled_server(path, arguments, logs, timeout)
            self._server = self._running.enter_context(starting)
        return self._server

    def close(self) -> None:
        self._server = None
        self._running.close()


@contextmanager
def command_server(
    command: list[str], values: dict[str, str], folder: Path, logs: Path, timeout: float
) -> Iterator[Server]:
    """Starts a user's server command in `folder`, and yields a client once it is ready.

    `{port}` and `values` are filled into each word. No shell is involved.
    """
    with socket.create_server((_LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    values = values | {"port": str(port)}
    words = [re.sub(r"\{(\w+)\}", lambda m: values.get(m[1], m[0]), word) for word in command]
    with (
        _started(
            "modelkiln.stages.children.lifetime", words, logs, timeout, folder, _GRACE_SECONDS
        ) as child,
        child.client(port) as server,
    ):

        def ready() -> bool:
            loading = any(state.get("state") in ("START", "LOADING") for state in _states(server))
            return not loading and any(server.get(route) for route in _HEALTH_ROUTES)

        child.wait_until(ready)
        yield server
