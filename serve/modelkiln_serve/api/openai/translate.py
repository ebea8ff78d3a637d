"""Translates a valid OpenAI request into an `EngineRequest`."""

from dataclasses import replace
from typing import Any

from modelkiln_serve.api.openai.conversation import conversation_of
from modelkiln_serve.api.openai.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
)
from modelkiln_serve.chat.images import image_prompt, placeholder_of
from modelkiln_serve.chat.prompt import Prompt, build_prompt
from modelkiln_serve.engines.base import CacheScope, ChatFormat, Image, RefusedError, Sampling
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.messages import EngineRequest

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def from_completion(request: CompletionRequest, serving: Serving) -> EngineRequest:
    """Builds the engine request for a text completion."""
    if request.suffix:
        raise RefusedError("suffix is not supported.", "suffix", "unsupported_parameter")
    if request.best_of not in (None, request.n):
        raise RefusedError("best_of must equal n.", "best_of", "unsupported_parameter")
    if request.max_tokens == 0 and not request.echo:
        raise RefusedError("max_tokens can be 0 only with echo.", "max_tokens", "invalid_value")
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise RefusedError(f"Prompts times n must be at most {MAX_CHOICES}.", "prompt")
    schema = request.response_format.required_schema()
    sampling = _sampling(request, serving, request.logprobs, schema)
    sampling = replace(sampling, scores_prompt=request.echo and request.logprobs is not None)
    return replace(_engine_request(request, request.prompt, sampling), echo=request.echo)


def from_chat(
    request: ChatRequest,
    serving: Serving,
    chat_format: ChatFormat,
    images: list[Image] | None = None,
) -> EngineRequest:
    """Renders a chat in this process and translates it. The server uses a renderer process."""
    prompt = build_prompt(conversation_of(request, is_vision=images is not None), chat_format)
    return from_prompt(request, serving, chat_format, prompt, images)


def from_prompt(
    request: ChatRequest,
    serving: Serving,
    chat_format: ChatFormat,
    prompt: Prompt,
    images: list[Image] | None,
) -> EngineRequest:
    """Builds the engine request for a rendered chat. `images` is None for a text-only model."""
    if request.top_logprobs and not request.logprobs:
        raise RefusedError("top_logprobs needs logprobs to be true.", "top_logprobs")
    logprobs = request.top_logprobs if request.logprobs else None
    sampling = _sampling(request, serving, logprobs, prompt.schema)
    translated = _engine_request(request, prompt.texts, sampling)
    if images is not None:
        placeholder = placeholder_of(chat_format.template or "")
        translated = replace(translated, prompts=[image_prompt(prompt.texts, placeholder, images)])
    return replace(
        translated,
        chat=True,
        stop=() if prompt.expected.forced else translated.stop,
        expected=prompt.expected,
        prefixes=prompt.prefixes,
        continues=request.continue_final_message,
        prediction=request.predicted_text(),
    )


def _engine_request(
    request: GenerationRequest, prompts: list[str] | list[list[int]], sampling: Sampling
) -> EngineRequest:
    return EngineRequest(
        prompts,
        sampling,
        n=request.n,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=tuple(request.stop),
        stream=request.stream,
    )


def _sampling(
    request: GenerationRequest,
    serving: Serving,
    logprobs: int | None,
    schema: dict[str, Any] | None,
) -> Sampling:
    """Builds the sampling settings: the request's own, over the model's defaults."""
    if schema is not None and request.ignore_eos:
        raise RefusedError("ignore_eos cannot be combined with a JSON schema.", "ignore_eos")
    settings: dict[str, Any] = {k: v for k, v in serving.sampling.items() if k in _MODEL_DEFAULTS}
    if request.repeat_penalty is not None:
        settings["repetition_penalty"] = request.repeat_penalty
    settings |= request.model_dump(include=set(_MODEL_DEFAULTS), exclude_none=True)
    settings["top_k"] = max(0, int(settings.get("top_k", 0)))
    return Sampling(
        **settings,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        seed=request.seed,
        logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
        logprobs=logprobs,
        json_schema=schema,
        ignore_eos=request.ignore_eos,
        cache=CacheScope(request.prompt_cache_key or None, request.cache_prompt),
    )
