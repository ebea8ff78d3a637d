"""The routes."""

import asyncio
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from modelkiln_serve.api.access import AccessMiddleware
from modelkiln_serve.api.errors import ApiError, quoted
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.openai.encoders import EmbeddingsRequest, RerankRequest
from modelkiln_serve.api.openai.images import load_images
from modelkiln_serve.api.openai.replies import ChatReply, CompletionReply
from modelkiln_serve.api.openai.requests import Body, ChatRequest, CompletionRequest, parse_body
from modelkiln_serve.api.openai.translate import from_chat, from_completion
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.pool import Pool
from modelkiln_serve.api.responses import CLIENT_GONE, GenerationResponse, encode
from modelkiln_serve.api.status import StatusRoutes
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.api.wire import json_response
from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS

_NO_TELEMETRY: Any = dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False)


class Routes:
    def __init__(self, pool: Pool, options: ServerOptions, metrics: Metrics) -> None:
        self._pool, self._options, self._metrics = pool, options, metrics

    async def chat(self, request: Request) -> Response:
        body, supervisor = await self._read(ChatRequest, request)
        chat_format = supervisor.require_available()
        images = await load_images(body, supervisor.spec.task, self._options)
        # A template can take long over a large chat, and other streams must go on meanwhile.
        engine_request, expected = await asyncio.to_thread(
            from_chat, body, supervisor.spec.serving, chat_format, images
        )
        usage = body.stream_options.include_usage
        reply = ChatReply(body.model, engine_request, expected, include_usage=usage)
        return GenerationResponse(
            supervisor, reply, request.scope["access"], self._options.client_timeout
        )

    async def completions(self, request: Request) -> Response:
        body, supervisor = await self._read(CompletionRequest, request)
        engine_request = from_completion(body, supervisor.spec.serving)
        reply = CompletionReply(
            body.model, engine_request, include_usage=body.stream_options.include_usage
        )
        return GenerationResponse(
            supervisor, reply, request.scope["access"], self._options.client_timeout
        )

    async def embeddings(self, request: Request) -> Response:
        return await _encode(request, *await self._read(EmbeddingsRequest, request))

    async def rerank(self, request: Request) -> Response:
        return await _encode(request, *await self._read(RerankRequest, request))

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _read(self, kind: type[Body], request: Request) -> tuple[Body, Supervisor]:
        body = parse_body(kind, await _read_body(request, self._options))
        record, spec = request.scope["access"], self._pool.find(body.model).spec
        record.model = spec.names[0]
        _require_route(body.model, spec.task, request.scope["path"])
        version = await self._pool.opened(body.model)
        return body, record.held.enter_context(version.in_use())


async def _encode(
    request: Request, body: EmbeddingsRequest | RerankRequest, supervisor: Supervisor
) -> Response:
    result = await encode(supervisor, body.engine_request(), request.receive)
    request.scope["access"].encoded = result
    return await asyncio.to_thread(lambda: json_response(body.reply(result)))


async def _read_body(request: Request, options: ServerOptions) -> bytes:
    message = f"The body is over the limit of {options.max_body} bytes (serve.max_body)."
    if int(request.headers.get("content-length", 0)) > options.max_body:
        raise ApiError(413, message, code="body_too_large")
    body = bytearray()
    try:
        async with asyncio.timeout(options.client_timeout):
            async for chunk in request.stream():
                body += chunk
                if len(body) > options.max_body:
                    raise ApiError(413, message, code="body_too_large")
    except TimeoutError:
        raise ApiError(408, f"The body took over {options.client_timeout:g} s to arrive.") from None
    except ClientDisconnect:
        raise ApiError(CLIENT_GONE, "The client hung up.") from None
    return bytes(body)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RefusedError):
        error = ApiError(400, str(error), error.param, error.code)
    elif isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {quoted(request.scope['path'])}."
        error = ApiError(error.status_code, message)
    assert isinstance(error, ApiError)
    request.scope["access"].error = error
    return error.response()


def create_app(pool: Pool, options: ServerOptions, metrics: Metrics) -> FastAPI:
    routes, status = Routes(pool, options, metrics), StatusRoutes(pool)
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    openai = APIRouter()
    openai.post("/chat/completions")(routes.chat)
    openai.post("/completions")(routes.completions)
    openai.post("/embeddings")(routes.embeddings)
    openai.post("/rerank")(routes.rerank)
    openai.get("/models")(status.models)
    openai.get("/models/{name:path}")(status.model)
    # /v3 is where OpenVINO Model Server has them.
    for prefix in ("/v1", "/v3"):
        app.include_router(openai, prefix=prefix)
    app.get("/v1/config")(status.config)
    app.post("/v1/config/reload")(status.reload)
    app.get("/v2/health/live")(status.live)
    app.get("/v2/health/ready")(status.ready)
    app.get("/v2/models/{name:path}/ready")(status.model_ready)
    app.get("/metrics")(routes.metrics)
    for kind in (ApiError, RefusedError, HTTPException):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(AccessMiddleware, api_key=options.api_key, metrics=metrics)
    return app


def _require_route(name: str, task: Task, path: str) -> None:
    _, prefix, route = path.split("/", 2)
    does, routes = TASKS[task].does, TASKS[task].routes
    if route not in routes:
        message = f"The model {name} {does}, so it has no {path}. Use /{prefix}/{routes[0]}."
        raise ApiError(400, message, "model", "wrong_route")
