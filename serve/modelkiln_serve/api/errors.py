"""Writes errors in Anthropic's shape for the Messages routes, and in OpenAI's for all others."""

import re
from typing import Any

from starlette.responses import Response

from modelkiln_serve.api.wire import json_response

CLIENT_GONE = 499
MESSAGES_PATH = "/v1/messages"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MESSAGES_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_IMAGE_CODES = ("images_not_supported", "too_many_images", "invalid_image", "invalid_image_url")
# Anthropic's clients know these errors by their words, and then shorten the history or drop a file.
_MESSAGES_WORDS = {
    "context_length_exceeded": "prompt is too long: ",
    "documents_not_supported": "Could not process PDF: ",
    **dict.fromkeys(_IMAGE_CODES, "Could not process image: "),
}
_COUNTS = re.compile(r"The prompt has \D*(\d+) tokens.* context length is (\d+)")


class ApiError(Exception):
    """An HTTP error, with OpenAI's `param` and `code`."""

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

    def messages_body(self) -> dict[str, Any]:
        start = _MESSAGES_WORDS.get(self.code or "", "")
        if counts := start and _COUNTS.match(str(self)):
            # Claude Code reads these two numbers, to know how much of the history must go.
            start += f"{counts[1]} tokens > {counts[2]} maximum. "
        kind = _MESSAGES_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{start}{self}"}}

    def response(self, path: str) -> Response:
        body = self.messages_body() if path.startswith(MESSAGES_PATH) else self.body()
        response = json_response(body, self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def hung_up() -> ApiError:
    return ApiError(CLIENT_GONE, "The client hung up.")


def quoted(text: str) -> str:
    """Shortens and quotes a client's text for an error message."""
    return repr(text if len(text) <= 100 else text[:100] + "...")
