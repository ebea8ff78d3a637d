"""Around every request: the API key, one log line, and the request metrics."""

import hmac
import json
import logging
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.openai.replies import Reply
from modelkiln_serve.worker.messages import Encoded

log = logging.getLogger("modelkiln.access")

# Orchestrators probe these, and hold no key.
_OPEN_PATHS = ("/v2/health/live", "/v2/health/ready")
_PLAIN = re.compile(r"[\w/:.,+-]{1,200}", re.ASCII)


@dataclass
class AccessRecord:
    """What the handlers learn about a request. It holds no text of a prompt or reply."""

    started: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    status: int | None = None
    model: str | None = None
    reply: Reply | None = None
    encoded: Encoded | None = None
    error: ApiError | None = None
    held: ExitStack = field(default_factory=ExitStack)
    """What the request keeps until its last byte is sent."""


class AccessMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._api_key, self._metrics = app, api_key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = scope["access"] = AccessRecord()

        async def note_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            self._authorize(scope)
            await self._app(scope, receive, note_status)
        except Exception as error:
            if isinstance(error, ApiError):
                record.error = error
            else:
                log.exception("A request failed unexpectedly")
                record.error = ApiError(500, "The server failed; its log has the details.")
            if record.status is None:
                await record.error.response()(scope, receive, send)
        finally:
            record.held.close()
            self._finish(scope, record)

    def _authorize(self, scope: Scope) -> None:
        if self._api_key is None or scope["path"] in _OPEN_PATHS:
            return
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            message = "The API key is missing or wrong; send it as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    def _finish(self, scope: Scope, record: AccessRecord) -> None:
        seconds = time.monotonic() - record.started
        status = record.error.status if record.error else record.status or 500
        fields: dict[str, object] = {"model": record.model, "seconds": f"{seconds:.3f}"}
        if record.model:
            self._metrics.requests.labels(record.model, status).inc()
        if record.reply and record.first_token:
            usage, wait = record.reply.usage(), record.first_token - record.started
            reasons = {delta.finish_reason or "none" for delta in record.reply.latest.values()}
            fields |= {
                "first_token": f"{wait:.3f}",
                "id": record.reply.id,
                "prompt_tokens": usage["prompt_tokens"],
                "completion_tokens": usage["completion_tokens"],
                "finish": ",".join(sorted(reasons)) or None,
            }
            cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
            self._metrics.first_token.labels(record.model).observe(wait)
            self._metrics.duration.labels(record.model).observe(seconds)
            self._metrics.prompt_tokens.labels(record.model).inc(usage["prompt_tokens"])
            self._metrics.cached_tokens.labels(record.model).inc(cached)
        if record.encoded:
            fields |= {"inputs": len(record.encoded.rows), "prompt_tokens": record.encoded.tokens}
            self._metrics.duration.labels(record.model).observe(seconds)
            self._metrics.prompt_tokens.labels(record.model).inc(record.encoded.tokens)
        if record.error:
            fields |= {"code": record.error.code, "error": record.error}
        details = " ".join(f"{k}={_safe(v)}" for k, v in fields.items() if v is not None)
        level = logging.WARNING if record.error and status != 499 else logging.INFO
        log.log(level, "%s %s %d %s", scope["method"], _safe(scope["path"]), status, details)


def _safe(value: object) -> str:
    """A client's text can neither break the line nor pass for another field."""
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text[:500])
