"""Applies the guards to every request, and writes its log line and its metrics."""

import json
import logging
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.guards import Guards
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.reply import Reply
from modelkiln_serve.worker.messages import Encoded

log = logging.getLogger("modelkiln.access")

_PLAIN = re.compile(r"[\w/:.,+-]{1,200}", re.ASCII)


@dataclass
class AccessRecord:
    """The facts about a request that its handlers collect for the log and the metrics."""

    started: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    status: int | None = None
    model: str | None = None
    reply: Reply | None = None
    encoded: Encoded | None = None
    error: ApiError | None = None
    held: ExitStack = field(default_factory=ExitStack)
    """Keeps the request's model loaded. It is closed once the engine is done with the request."""


class AccessMiddleware:
    """ASGI middleware that guards a request, turns an exception into an error, and logs it."""

    def __init__(self, app: ASGIApp, guards: Guards, metrics: Metrics) -> None:
        self._app, self._guards, self._metrics = app, guards, metrics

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
            self._guards.check(scope)
            await self._app(scope, receive, note_status)
        except Exception as error:
            if isinstance(error, ApiError):
                record.error = error
            else:
                log.exception("A request failed unexpectedly")
                record.error = ApiError(500, "The server failed; its log has the details.")
            if record.status is None:
                await record.error.response(scope["path"])(scope, receive, send)
        finally:
            record.held.close()
            self._finish(scope, record)

    def _finish(self, scope: Scope, record: AccessRecord) -> None:
        seconds = time.monotonic() - record.started
        status = record.error.status if record.error else record.status or 500
        fields: dict[str, object] = {"model": record.model, "seconds": f"{seconds:.3f}"}
        if record.model:
            self._metrics.requests.labels(record.model, status).inc()
        if record.reply and record.first_token:
            usage, wait = record.reply.usage, record.first_token - record.started
            reasons = {delta.finish_reason or "none" for delta in record.reply.latest.values()}
            fields |= {
                "first_token": f"{wait:.3f}",
                "id": record.reply.id,
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "finish": ",".join(sorted(reasons)) or None,
            }
            self._metrics.first_token.labels(record.model).observe(wait)
            self._metrics.duration.labels(record.model).observe(seconds)
            self._metrics.prompt_tokens.labels(record.model).inc(usage.prompt)
            self._metrics.cached_tokens.labels(record.model).inc(usage.cached or 0)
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
    """Quotes a value for the log, so that it can neither break the line nor pass for a field."""
    text = str(value)
    return text if _PLAIN.fullmatch(text) else json.dumps(text[:500])
