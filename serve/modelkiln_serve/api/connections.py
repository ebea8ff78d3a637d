"""Limits how many connections are open, and how long their clients may stall."""

import asyncio
import logging
import sys
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger("modelkiln.serve")

# asyncio accepts this many connections at a time, for a few rounds before any can be closed.
ACCEPTED_AT_ONCE = 16
# File descriptors for those connections, for the pipes to child processes, and for model files.
_SPARE_FILES = 128
_WARNING_SECONDS = 60
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\n"
    b"Retry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
)


def _within_file_limit(wanted: int) -> int:
    """Raises the limit on open files if it can, and returns how many connections fit under it."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    files = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    if (most := max(ACCEPTED_AT_ONCE, files - _SPARE_FILES)) < wanted:
        log.warning("Only %d files may be open, so connections are limited to %d", files, most)
    return min(most, wanted)


class Connections:
    """The open connections of one server, with their limit and their timeouts."""

    def __init__(self, most: int, header_timeout: float, client_timeout: float) -> None:
        self.header_timeout, self.client_timeout = header_timeout, client_timeout
        self._most = _within_file_limit(most)
        self._open: dict[Connection, None] = {}
        """The open connections, least recently used first."""
        self._next_warning = 0.0

    def add(self, new: "Connection") -> None:
        """Adds a connection, and at the limit drops the least recently used that awaits its client.

        So health probes still get in. If all others are being answered, the new one gets a 503.
        """
        self._open[new] = None
        if len(self._open) > self._most:
            dropped = next(one for one in self._open if not one.answering)
            self.remove(dropped)
            dropped.drop(_FULL if dropped is new else b"")
            if time.monotonic() > self._next_warning:
                self._next_warning = time.monotonic() + _WARNING_SECONDS
                log.warning(
                    "Connections are at their limit of %d (serve.max_connections)", self._most
                )

    def mark_used(self, connection: "Connection") -> None:
        if connection in self._open:
            self._open[connection] = self._open.pop(connection)

    def remove(self, connection: "Connection") -> None:
        self._open.pop(connection, None)


class Connection(H11Protocol):
    """An HTTP connection that is dropped if its client stalls.

    It builds on h11, which unlike httptools limits the size of headers. uvicorn has no public hook
    for this, so requirements/serve.txt pins the releases whose `H11Protocol` it is tested with.
    """

    def __init__(self, all_connections: Connections, **arguments: Any) -> None:
        arguments["app_state"] = {"connection": self}
        super().__init__(**arguments)
        self.answering = 0
        """The number of requests that have arrived whole and are still being answered."""
        self._all, self._requests = all_connections, 0
        self._header_timer: asyncio.TimerHandle | None = None
        self._reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wire = transport
        self._await_headers()
        self._all.add(self)

    def data_received(self, data: bytes) -> None:
        self._await_headers()
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        self._stop_watching_reader()
        self._all.remove(self)
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        self._stop_watching_reader()
        super().resume_writing()

    def drop(self, last_words: bytes = b"") -> None:
        self._wire.write(last_words)
        self._wire.abort()

    async def handle(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs one request, and counts it as `answering` once its body has arrived."""
        arrived = False

        async def note_arrival() -> Message:
            nonlocal arrived
            message = await receive()
            if not arrived and not message.get("more_body"):
                arrived, self.answering = True, self.answering + 1
            return message

        self._stop_timer()
        self._requests += 1
        self._all.mark_used(self)
        try:
            await app(scope, note_arrival, send)
        finally:
            self._requests -= 1
            self.answering -= arrived
            self._all.mark_used(self)

    def _await_headers(self) -> None:
        if not self._requests and not self._header_timer:
            loop = asyncio.get_running_loop()
            self._header_timer = loop.call_later(self._all.header_timeout, self.drop)

    def _watch_reader(self, unsent_before: int | None) -> None:
        """Aborts the connection if the client has read nothing since the last check.

        A graceful close would keep the reply in memory until it was read.
        """
        if (unsent := self._wire.get_write_buffer_size()) == unsent_before:
            self.drop()
        else:
            loop, seconds = asyncio.get_running_loop(), self._all.client_timeout
            self._reader_timer = loop.call_later(seconds, self._watch_reader, unsent)

    def _stop_watching_reader(self) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()

    def _stop_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


def tracked(app: ASGIApp) -> ASGIApp:
    """Wraps an application, so that each connection counts its own requests."""

    async def tracking(scope: Scope, receive: Receive, send: Send) -> None:
        await scope["state"]["connection"].handle(app, scope, receive, send)

    return tracking
