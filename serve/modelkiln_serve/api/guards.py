"""Checks a request's API key, and keeps other sites' pages out by its Origin and Host."""

import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from modelkiln_serve.api.errors import ApiError, quoted
from modelkiln_serve.api.options import ServerOptions

# Orchestrators probe these, and hold no key.
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready", "/health")


class Guards:
    """The checks that a request must pass before it reaches a route."""

    def __init__(self, options: ServerOptions, on_loopback: bool) -> None:
        self._options = options
        self._checks_host = on_loopback or bool(options.allowed_hosts)

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        self._check_origin(headers.get("origin"), host)
        if scope["path"] not in _OPEN_PATHS:
            self._check_host(host)
            self._check_key(headers)

    def _check_origin(self, origin: str | None, host: str) -> None:
        """Refuses a foreign origin, since CORS does not stop a page from sending a simple POST."""
        allowed = {f"http://{host}", f"https://{host}", *self._options.allowed_origins}
        if origin is not None and allowed.isdisjoint((origin.lower(), "*")):
            message = f"The origin {quoted(origin)} is not in serve.allowed_origins."
            raise ApiError(403, message, code="origin_not_allowed")

    def _check_host(self, host: str) -> None:
        """Refuses an unknown host name, against DNS rebinding.

        A page can point its own name at 127.0.0.1, and then has the server's origin.
        """
        if not self._checks_host or not host:
            return
        allowed = {"localhost", self._options.host.lower(), *self._options.allowed_hosts}
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if not allowed.isdisjoint((name, host, "*")) or ipaddress.ip_address(name).is_loopback:
                return
        message = f"The host {quoted(host)} is not in serve.allowed_hosts."
        raise ApiError(403, message, code="host_not_allowed")

    def _check_key(self, headers: Headers) -> None:
        if (key := self._options.api_key) is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(
            hmac.compare_digest(one.strip().encode("latin-1"), key.encode()) for one in given
        ):
            message = (
                "The API key is missing or wrong; send it as `Authorization: Bearer KEY`, "
                "or as `x-api-key: KEY`."
            )
            raise ApiError(401, message, code="invalid_api_key")
