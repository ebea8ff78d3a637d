"""A proxy between the client and a test server. It records requests, and breaks chosen ones."""

import http.client
import socket
from contextlib import closing
from dataclasses import dataclass

from tests.destinations.servers import Handler, Server
from tests.support.artifacts import flipped

LARGE = 100_000


@dataclass
class Request:
    method: str
    path: str
    size: int
    headers: dict

    @property
    def writes(self):
        return self.method not in ("GET", "HEAD")

    @property
    def uploads_weights(self):
        return self.method == "PUT" and self.size > LARGE


class Proxy(Server):
    """`fault` takes a request and gives None, a status to answer with, or one of these words.

    cut: hang up halfway through the request. cut reply, flip reply: damage a large reply.
    lose reply: carry the request out and hang up. flip: change a byte of the request.
    """

    def __init__(self, upstream):
        super().__init__(_Forwarder)
        self.upstream, self.requests = upstream, []
        self.fault_headers = {"Retry-After": "0"}
        self.heal()

    def heal(self):
        self.fault = lambda request: None

    def fail(self, fault, when, times=1):
        left = iter(range(times))
        self.fault = lambda r: fault if when(r) and next(left, None) is not None else None


class _Forwarder(Handler):
    def answer(self):
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, size, dict(self.headers))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        body = self.rfile.read(size // 2 if fault == "cut" else size)
        if isinstance(fault, int):
            return self.reply(fault, headers=self.server.fault_headers)
        if fault == "cut" and not size:
            return self._hang_up()
        with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {key: value for key, value in self.headers.items() if key != "Expect"}
            upstream.request(
                self.command, self.path, flipped(body) if fault == "flip" else body, headers
            )
            if fault == "cut":
                return self._hang_up()
            response = upstream.getresponse()
            return self._relay(response, response.read(), fault)

    def _relay(self, response, data, fault):
        if fault == "lose reply":
            return self._hang_up()
        own = ("Connection", "Transfer-Encoding", "Server", "Date")
        headers = {k.title(): v for k, v in response.getheaders() if k.title() not in own}
        if fault == "cut reply" and len(data) > LARGE:
            self.reply(response.status, data[: len(data) // 2], headers)
            return self._hang_up()
        damaged = fault == "flip reply" and len(data) > LARGE
        return self.reply(response.status, flipped(data) if damaged else data, headers)

    def _hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
