"""Handles the routes that run a model. Every chat protocol becomes one `ChatRequest` first."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from modelkiln_serve.api.bodies import Body, parse_body
from modelkiln_serve.api.errors import ApiError, hung_up
from modelkiln_serve.api.exchange import GenerationResponse, await_single_answer, unless_hung_up
from modelkiln_serve.api.messages.replies import MessagesReply
from modelkiln_serve.api.messages.requests import MessagesRequest
from modelkiln_serve.api.openai.conversation import conversation_of
from modelkiln_serve.api.openai.encoders import EmbeddingsRequest, RerankRequest
from modelkiln_serve.api.openai.images import load_images
from modelkiln_serve.api.openai.replies import ChatReply, CompletionReply
from modelkiln_serve.api.openai.requests import ChatRequest, CompletionRequest
from modelkiln_serve.api.openai.translate import from_completion, from_prompt
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.pool import Pool
from modelkiln_serve.api.reply import CountReply, Reply
from modelkiln_serve.api.responses.replies import ResponsesReply
from modelkiln_serve.api.responses.requests import ResponsesRequest
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.api.tokenizing import (
    DetokenizeRequest,
    TokenizerBody,
    TokenizeRequest,
    only_model,
    tokenizer_info,
)
from modelkiln_serve.api.wire import json_response, large_json_response
from modelkiln_serve.chat.prompt import build_prompt
from modelkiln_serve.engines.schemas import require_valid
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS
from modelkiln_serve.worker.messages import EngineRequest

T = TypeVar("T")
Chat = TypeVar("Chat", ChatRequest, ResponsesRequest, MessagesRequest)

_CHAT = "chat/completions"
# A body up to this size is read in a few milliseconds, whatever it holds.
_SMALL_BODY = 16 * 1024


class Routes:
    """The handlers of the routes that run a model."""

    def __init__(self, pool: Pool, options: ServerOptions) -> None:
        self._pool, self._options = pool, options
        # Threads share the interpreter, so more of them would only starve the event loop.
        self._thread_lock = asyncio.Lock()

    async def chat(self, request: Request) -> Response:
        body, supervisor, engine_request = await self._read_chat(ChatRequest, request)
        reply = ChatReply(
            body.model, engine_request, include_usage=body.stream_options.include_usage
        )
        return await self._answer(request, supervisor, reply)

    async def responses(self, request: Request) -> Response:
        body, supervisor, engine_request = await self._read_chat(ResponsesRequest, request)
        limit = supervisor.spec.serving.max_tokens
        reply = await self._off_event_loop(
            request, partial(ResponsesReply, body, engine_request, limit)
        )
        return await self._answer(request, supervisor, reply)

    async def messages(self, request: Request) -> Response:
        body, supervisor, engine_request = await self._read_chat(MessagesRequest, request)
        reply = MessagesReply(body.model, engine_request, supervisor.spec.serving.max_tokens)
        return await self._answer(request, supervisor, reply)

    async def count_responses(self, request: Request) -> Response:
        body, supervisor, engine_request = await self._read_chat(ResponsesRequest, request)
        reply = CountReply(body.model, engine_request, object="response.input_tokens")
        return await self._answer(request, supervisor, reply)

    async def count_messages(self, request: Request) -> Response:
        body, supervisor, engine_request = await self._read_chat(MessagesRequest, request)
        return await self._answer(request, supervisor, CountReply(body.model, engine_request))

    async def completions(self, request: Request) -> Response:
        body, supervisor = await self._read(CompletionRequest, request, "completions")
        engine_request, usage = from_completion(body, supervisor.spec.serving), body.stream_options
        reply = CompletionReply(body.model, engine_request, include_usage=usage.include_usage)
        return await self._answer(request, supervisor, reply)

    async def embeddings(self, request: Request) -> Response:
        return await _encode(request, *await self._read(EmbeddingsRequest, request, "embeddings"))

    async def rerank(self, request: Request) -> Response:
        return await _encode(request, *await self._read(RerankRequest, request, "rerank"))

    async def tokenize(self, request: Request) -> Response:
        return await _tokenize(request, *await self._read(TokenizeRequest, request, "completions"))

    async def detokenize(self, request: Request) -> Response:
        return await _tokenize(
            request, *await self._read(DetokenizeRequest, request, "completions")
        )

    async def tokenizer_info(self, request: Request) -> Response:
        body = TokenizerBody(model=request.query_params.get("model", ""))
        _, supervisor = await self._hold(body, request, "completions")
        return json_response(tokenizer_info(supervisor.require_available()))

    async def _read(
        self, kind: type[Body], request: Request, route: str
    ) -> tuple[Body, Supervisor]:
        """Reads and validates a request's body, and waits until its model is loaded."""
        data = await _read_body(request, self._options)
        request.state.is_small = len(data) <= _SMALL_BODY
        body = await self._off_event_loop(request, partial(parse_body, kind, data))
        return await self._hold(body, request, route)

    async def _hold(self, body: Body, request: Request, route: str) -> tuple[Body, Supervisor]:
        """Checks that the model serves this route, and keeps it loaded for the request."""
        if isinstance(body, TokenizerBody) and not body.model:
            body.model = only_model(version.spec for version in self._pool.by_name.values())
        record, spec = request.scope["access"], self._pool.find(body.model).spec
        record.model = spec.names[0]
        _require_route(body.model, spec.task, route, request.scope["path"])
        return body, await unless_hung_up(self._pool.hold(body.model, record.held), request.receive)

    async def _read_chat(
        self, kind: type[Chat], request: Request
    ) -> tuple[Chat, Supervisor, EngineRequest]:
        """Turns a chat in any protocol into an engine request.

        It translates the body to a `ChatRequest`, loads its images, and has a renderer process
        build its prompt.
        """
        body, supervisor = await self._read(kind, request, _CHAT)
        chat_format, spec = supervisor.require_available(), supervisor.spec
        chat = await self._off_event_loop(request, body.as_chat)
        chat.prompt_cache_key, chat.cache_prompt = body.prompt_cache_key, body.cache_prompt
        images = await unless_hung_up(load_images(chat, spec.task, self._options), request.receive)
        conversation = await self._off_event_loop(
            request, partial(conversation_of, chat, is_vision=images is not None)
        )
        rendering = self._pool.renderers.run(build_prompt, conversation, chat_format)
        prompt = await unless_hung_up(rendering, request.receive)
        return body, supervisor, from_prompt(chat, spec.serving, chat_format, prompt, images)

    async def _answer(self, request: Request, supervisor: Supervisor, reply: Reply) -> Response:
        """Checks the request's JSON schema, and returns the response that generates the reply."""
        if (schema := reply.request.sampling.json_schema) is not None:
            await unless_hung_up(self._pool.renderers.run(require_valid, schema), request.receive)
        record = request.scope["access"]
        return GenerationResponse(supervisor, reply, record, self._options.client_timeout)

    async def _off_event_loop(self, request: Request, work: Callable[[], T]) -> T:
        """Runs work that grows with the body on a thread, unless the body is small."""
        if request.state.is_small:
            return work()
        async with self._thread_lock:
            return await asyncio.to_thread(work)


async def _encode(
    request: Request, body: EmbeddingsRequest | RerankRequest, supervisor: Supervisor
) -> Response:
    result = await await_single_answer(supervisor, body.engine_request(), request.receive)
    request.scope["access"].encoded = result
    request.scope["access"].held.close()
    return await asyncio.to_thread(lambda: large_json_response(body.reply(result)))


async def _tokenize(
    request: Request, body: TokenizeRequest | DetokenizeRequest, supervisor: Supervisor
) -> Response:
    result = await await_single_answer(supervisor, body.engine_request(), request.receive)
    request.scope["access"].held.close()
    return json_response(body.reply(result, supervisor.spec))


async def _read_body(request: Request, options: ServerOptions) -> bytes:
    """Reads a request's bytes, within `max_body` and `client_timeout`."""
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
        raise hung_up() from None
    return bytes(body)


def _require_route(name: str, task: Task, route: str, path: str) -> None:
    does, routes, prefix = TASKS[task].does, TASKS[task].routes, "v3" if path[:3] == "/v3" else "v1"
    if route not in routes:
        message = f"The model {name} {does}, so it has no {path}. Use /{prefix}/{routes[0]}."
        raise ApiError(400, message, "model", "wrong_route")
