"""Starts the HTTP front and the engines, and stops them in order."""

import asyncio
import ipaddress
import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from modelkiln_serve.api.app import create_app
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.engines import require_device, require_library
from modelkiln_serve.model.spec import ModelSpec

log = logging.getLogger("modelkiln.serve")


def run(
    specs: list[ModelSpec],
    options: ServerOptions,
    *,
    on_listening: Callable[[int], None] | None = None,
) -> None:
    """Serves until SIGTERM or Ctrl-C. `on_listening` is given the port."""
    _check(specs)
    with (
        _logged_to_stderr("modelkiln.serve", logging.INFO),
        _logged_to_stderr("modelkiln.access", logging.INFO),
        _logged_to_stderr("uvicorn.error", logging.WARNING),
        _listen(options) as listener,
    ):
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        names = ", ".join(name for spec in specs for name in spec.names)
        log.info("Listening on http://%s:%d/v1 for %s", host, port, names)
        if options.api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach this address can use it; set MODELKILN_API_KEY")
        if on_listening:
            on_listening(port)
        asyncio.run(_serve(specs, options, listener))


class _DrainingServer(uvicorn.Server):
    def __init__(self, supervisors: list[Supervisor], options: ServerOptions, metrics: Metrics):
        config = uvicorn.Config(
            create_app(supervisors, options, metrics),
            lifespan="off",
            http="h11",  # Unlike httptools, it limits the size of headers.
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            # Longer than clients keep an idle connection, or they would race its closing.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(options.drain_timeout) + 3,
        )
        super().__init__(config)
        self._supervisors, self._drain_timeout = supervisors, options.drain_timeout

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again later: a drain is a clean exit."""
        self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping; open requests have %g s to finish", self._drain_timeout)
        asyncio.get_running_loop().call_later(self._drain_timeout, self._fail_requests)
        await super().shutdown(sockets)
        self._fail_requests()

    def _fail_requests(self) -> None:
        for supervisor in self._supervisors:
            supervisor.fail_requests("The server is shutting down.", "shutting_down")


async def _serve(specs: list[ModelSpec], options: ServerOptions, listener: socket.socket) -> None:
    metrics = Metrics()
    supervisors = [Supervisor(spec, options, metrics) for spec in specs]
    server = _DrainingServer(supervisors, options, metrics)
    async with asyncio.TaskGroup() as group:
        engines = [group.create_task(supervisor.run()) for supervisor in supervisors]
        await server.serve([listener])
        for engine in engines:
            engine.cancel()


def _check(specs: list[ModelSpec]) -> None:
    if not specs:
        raise InputError("there is no model to serve; export one first")
    name, count = Counter(name for spec in specs for name in spec.names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} models are named {name}; give each its own name")
    for spec in specs:
        require_library(spec.format)
        # A CPU is always there, and asking would load the runtime into the front for good.
        if spec.device != "CPU":
            require_device(spec.format, spec.device)


def _listen(options: ServerOptions) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise MachineError(
            f"cannot listen on {options.host}:{options.port}: {error}; "
            "choose another --port or --host, or stop what is using it"
        ) from error
    # Connections inherit this. Without it, a small chunk can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _logged_to_stderr(name: str, level: int) -> Iterator[None]:
    """Unless the calling program has given this logger a handler of its own."""
    logger, handler = logging.getLogger(name), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    earlier_level, propagated = logger.level, logger.propagate
    if not logger.handlers:
        logger.addHandler(handler)
        logger.setLevel(level)
        logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
        logger.propagate = propagated
