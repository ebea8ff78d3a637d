"""Starts the HTTP front and the engines, and stops them in order."""

import asyncio
import ipaddress
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from modelkiln_serve.api.app import create_app
from modelkiln_serve.api.connections import ACCEPTED_AT_ONCE, Connection, Connections, tracked
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.pool import Pool, servable
from modelkiln_serve.catalog import Catalog
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.common.hangups import noting_hangups
from modelkiln_serve.engines.support import why_sequential

log = logging.getLogger("modelkiln.serve")

_BACKLOG = 2048
_LAST_RESORT_SECONDS = 15
_HANGUP_SECONDS = 0.1


def run(
    read: Callable[[], Catalog],
    options: ServerOptions,
    *,
    on_listening: Callable[[int], None] | None = None,
) -> None:
    """Serves until SIGTERM or Ctrl-C. `read` is called again at each reload.

    `on_listening` is given the port.
    """
    with noting_hangups() as hangups:
        catalog = servable(read(), options)
        catalog.require_models()
        _serve(catalog, read, options, hangups, on_listening)


def _serve(
    catalog: Catalog,
    read: Callable[[], Catalog],
    options: ServerOptions,
    hangups: list[int],
    on_listening: Callable[[int], None] | None,
) -> None:
    """Opens the port, loads the models behind it, and answers requests until it is stopped."""
    with (
        _logged_to_stderr("modelkiln.serve", logging.INFO),
        _logged_to_stderr("modelkiln.access", logging.INFO),
        _logged_to_stderr("uvicorn.error", logging.WARNING),
        _listen(options) as listener,
    ):
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        names = ", ".join(name for spec in catalog.specs for name in spec.names)
        log.info("Listening on http://%s:%d/v1 for %s", host, port, names)
        log.info("Loading the models; a request gets 503 until its model has loaded")
        for spec in catalog.specs:
            if reason := why_sequential(spec.format, spec.device, spec.task, spec.serving.state):
                log.info("%s answers one request at a time: %s", spec.names[0], reason)
        on_loopback = ipaddress.ip_address(address).is_loopback
        if options.api_key is None and not on_loopback:
            log.warning("Anyone who can reach this address can use it")

        metrics = Metrics()
        pool = Pool(read, options, metrics)
        app = create_app(pool, options, metrics, on_loopback=on_loopback)
        server = _DrainingServer(app, pool, options)

        async def serve() -> None:
            if on_listening:
                on_listening(port)
            pool.start(catalog)
            pool.in_background(_reload_on_hangups(pool, hangups))
            try:
                await server.serve([listener])
            finally:
                await pool.stop()

        try:
            asyncio.run(serve())
        finally:
            server.last_resort.cancel()


class _DrainingServer(uvicorn.Server):
    """A uvicorn server that lets open requests finish for `drain_timeout`, then fails them."""

    def __init__(self, app: ASGIApp, pool: Pool, options: ServerOptions):
        connections = Connections(
            options.max_connections, options.header_timeout, options.client_timeout
        )
        config = uvicorn.Config(
            tracked(app),
            lifespan="off",
            http=cast(Any, partial(Connection, connections)),
            backlog=ACCEPTED_AT_ONCE,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            # Longer than clients keep an idle connection, or they would race its closing.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(options.drain_timeout) + 3,
        )
        super().__init__(config)
        self._pool, self._drain_timeout = pool, options.drain_timeout
        # A thread that hangs, as on a dead network volume, would hold up the exit for ever.
        self.last_resort = threading.Timer(
            options.drain_timeout + _LAST_RESORT_SECONDS, os._exit, [1]
        )
        self.last_resort.daemon = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has one number for the queue's length and for how many it accepts at a time.
        for listener in sockets or []:
            listener.listen(_BACKLOG)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain at the first signal, and forces the exit at the second.

        Unlike uvicorn's handler, it does not raise the signal again later: a drain is a clean exit.
        """
        self.force_exit = self.should_exit
        self.should_exit = True
        if not self.force_exit:
            self.last_resort.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping; open requests have %g s to finish", self._drain_timeout)
        asyncio.get_running_loop().call_later(self._drain_timeout, self._fail_requests)
        await super().shutdown(sockets)
        self._fail_requests()

    def _fail_requests(self) -> None:
        self._pool.renderers.close()
        for version in self._pool.residency.loaded:
            version.supervisor.fail_requests("The server is shutting down.", "shutting_down")


async def _reload_on_hangups(pool: Pool, hangups: list[int]) -> None:
    """Reloads after each SIGHUP. All that come during a start or a reload share the next one."""
    while True:
        await asyncio.sleep(_HANGUP_SECONDS)
        if hangups:
            hangups.clear()
            await asyncio.wait([pool.in_background(pool.reload())])


def _listen(options: ServerOptions) -> socket.socket:
    """Opens the listening socket. An address beyond loopback needs a key, or `allow_anonymous`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            options.host, options.port, type=socket.SOCK_STREAM
        )[0]
        is_guarded = options.api_key or ipaddress.ip_address(address[0]).is_loopback
        if not is_guarded and not options.allow_anonymous:
            raise InputError(
                f"anyone who can reach {options.host} could use the models, since there is no API "
                "key; set MODELKILN_API_KEY, or if that is meant, --set serve.allow_anonymous=true"
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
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
    """Sends a logger to standard error, unless the calling program has given it a handler."""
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
