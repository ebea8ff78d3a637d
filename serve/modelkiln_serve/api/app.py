"""Builds the FastAPI application: its routes, error handlers and middleware."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from modelkiln_serve.api.access import AccessMiddleware
from modelkiln_serve.api.errors import MESSAGES_PATH, ApiError, quoted
from modelkiln_serve.api.guards import Guards
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.pool import Pool
from modelkiln_serve.api.routes import Routes
from modelkiln_serve.api.status import StatusRoutes
from modelkiln_serve.engines.base import RefusedError

_NO_TELEMETRY: Any = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RefusedError):
        error = ApiError(400, str(error), error.param, error.code)
    elif isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}."
        error = ApiError(error.status_code, message)
    assert isinstance(error, ApiError)
    request.scope["access"].error = error
    return error.response(request.scope["path"])


def create_app(
    pool: Pool, options: ServerOptions, metrics: Metrics, *, on_loopback: bool = True
) -> FastAPI:
    """Builds the application that serves a pool's models."""

    async def read_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes, status = Routes(pool, options), StatusRoutes(pool)
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    openai = APIRouter()
    openai.post("/chat/completions")(routes.chat)
    openai.post("/responses")(routes.responses)
    openai.post("/responses/input_tokens")(routes.count_responses)
    openai.post("/completions")(routes.completions)
    openai.post("/embeddings")(routes.embeddings)
    openai.post("/rerank")(routes.rerank)
    openai.get("/models")(status.models)
    openai.get("/models/{name:path}")(status.model)
    # /v3 is where OpenVINO Model Server has them.
    for prefix in ("/v1", "/v3"):
        app.include_router(openai, prefix=prefix)
    app.post(MESSAGES_PATH)(routes.messages)
    app.post(f"{MESSAGES_PATH}/count_tokens")(routes.count_messages)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/tokenizer_info")(routes.tokenizer_info)
    app.get("/v1/config")(status.config)
    app.post("/v1/config/reload")(status.reload)
    for method in (app.get, app.head):
        method("/health")(status.ready)
        method("/v2/health/live")(status.live)
        method("/v2/health/ready")(status.ready)
        method("/v2/models/{name:path}/ready")(status.model_ready)
    app.get("/metrics")(read_metrics)
    for kind in (ApiError, RefusedError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(AccessMiddleware, guards=Guards(options, on_loopback), metrics=metrics)
    if options.allowed_origins:
        # Outermost, since a preflight carries no key, and a page must be able to read a 401.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app
