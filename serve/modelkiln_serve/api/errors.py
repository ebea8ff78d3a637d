"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import Response

from modelkiln_serve.api.wire import json_response

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, general)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        response = json_response(self.body(), self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def quoted(text: str) -> str:
    """A client's own text, made fit for a message."""
    return repr(text if len(text) <= 100 else text[:100] + "...")
