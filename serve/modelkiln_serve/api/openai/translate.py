"""Translates a valid OpenAI request into an engine's."""

import json
import re
from dataclasses import replace
from typing import Any

from modelkiln_serve.api.errors import quoted
from modelkiln_serve.api.openai.conversation import call_schema, spell_out_tools, template_message
from modelkiln_serve.api.openai.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Tool,
)
from modelkiln_serve.api.openai.vision import (
    IMAGE_MARK,
    image_prompt,
    placeholder_of,
    with_typed_parts,
)
from modelkiln_serve.chat import tool_formats
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.chat.template import choose_template, render
from modelkiln_serve.chat.tool_formats import HERMES, THINK_END, THINK_START
from modelkiln_serve.engines.base import ChatFormat, Image, RefusedError, Sampling
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.messages import EngineRequest

MAX_SCHEMA_CHARACTERS = 100_000
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# For a forced call where the model's own form is unknown: the JSON object alone.
_PLAIN_JSON = replace(HERMES, opening="")


def from_completion(request: CompletionRequest, serving: Serving) -> EngineRequest:
    if request.suffix:
        raise RefusedError("suffix is not supported.", "suffix", "unsupported_parameter")
    if request.best_of not in (None, request.n):
        raise RefusedError("best_of must equal n.", "best_of", "unsupported_parameter")
    if request.echo and request.logprobs is not None:
        message = "echo cannot be combined with logprobs: the prompt's tokens are not scored."
        raise RefusedError(message, "echo", "unsupported_parameter")
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise RefusedError(f"Prompts times n must be at most {MAX_CHOICES}.", "prompt")
    schema = request.response_format.required_schema()
    sampling = _sampling(request, serving, request.logprobs, schema)
    return replace(_engine_request(request, request.prompt, sampling), echo=request.echo)


def from_chat(
    request: ChatRequest,
    serving: Serving,
    chat_format: ChatFormat,
    images: list[Image] | None = None,
) -> tuple[EngineRequest, Expectation]:
    """`images` is None for a model that takes only text."""
    if request.top_logprobs and not request.logprobs:
        raise RefusedError("top_logprobs needs logprobs to be true.", "top_logprobs")
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools]
    forced = _forced_tools(request, tools)
    if request.tool_choice == "none":
        tools = []
    template = choose_template(chat_format, with_tools=bool(tools))
    messages = [template_message(message) for message in request.messages]
    form = tool_formats.tool_form(template)
    if not re.search(r"\btools\b|\btool_calls\b", template):
        messages, form = spell_out_tools(messages, tools), HERMES
    placeholder = IMAGE_MARK if images is None else placeholder_of(template)
    if placeholder != IMAGE_MARK:
        messages = [with_typed_parts(message) for message in messages]
    prompt = render(chat_format, messages, tools=tools, variables=_variables(request, template))

    schema = request.response_format.required_schema()
    if forced:
        form = form or _PLAIN_JSON
        schema = call_schema(forced, form)
    elif tools and form is None:
        raise RefusedError(
            "This model writes tool calls in a form that the server cannot parse; it knows the "
            "Hermes, Llama 3 and Mistral forms. Force a call with tool_choice instead.",
            "tools",
            "unsupported_parameter",
        )
    elif tools and schema is not None:
        message = "response_format leaves the model no way to call a tool; set tool_choice."
        raise RefusedError(message, "response_format", "unsupported_parameter")

    thinking = prompt.rstrip().endswith(THINK_START)
    if schema is not None and thinking:
        # The grammar holds from the first token on, so it leaves no room for reasoning.
        prompt += f"\n{THINK_END}\n\n"
    if forced and form:
        prompt += form.opening
    expected = Expectation(
        reasoning=schema is None and tool_formats.has_think_tags(template),
        inside_reasoning=thinking,
        tool_form=form if tools else None,
        tool_names=frozenset(tool["function"]["name"] for tool in tools),
        inside_call=bool(forced),
        single_call=not request.parallel_tool_calls,
    )
    logprobs = request.top_logprobs if request.logprobs else None
    engine_request = _engine_request(
        request, [prompt], _sampling(request, serving, logprobs, schema)
    )
    if images is not None:
        engine_request = replace(
            engine_request, prompts=[image_prompt(prompt, placeholder, images)]
        )
    return replace(engine_request, chat=True, markers=expected.markers), expected


def _forced_tools(request: ChatRequest, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    choice = request.tool_choice
    if isinstance(choice, Tool):
        named = [tool for tool in tools if tool["function"]["name"] == choice.function.name]
        if not named:
            message = f"tool_choice names {quoted(choice.function.name)}, which is not in tools."
            raise RefusedError(message, "tool_choice")
        return named
    if choice == "required" and not tools:
        raise RefusedError("tool_choice is required, but there are no tools.", "tool_choice")
    return tools if choice == "required" else []


def _variables(request: ChatRequest, template: str) -> dict[str, Any]:
    variables = dict(request.chat_template_kwargs)
    if taken := variables.keys() & {"messages", "tools"}:
        message = f"chat_template_kwargs cannot set {min(taken)}."
        raise RefusedError(message, "chat_template_kwargs")
    if request.reasoning_effort is not None:
        if "reasoning_effort" not in template:
            message = "This model's chat template has no use for reasoning_effort."
            raise RefusedError(message, "reasoning_effort", "unsupported_parameter")
        variables["reasoning_effort"] = request.reasoning_effort
    return variables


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
    if schema is not None and request.ignore_eos:
        raise RefusedError("ignore_eos cannot be combined with a JSON schema.", "ignore_eos")
    if schema is not None and len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise RefusedError(f"The JSON schema is over {MAX_SCHEMA_CHARACTERS} characters.")
    settings: dict[str, Any] = {k: v for k, v in serving.sampling.items() if k in _MODEL_DEFAULTS}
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
    )
