"""Tokenizes a request and compiles its schema, which is slow and may run on any thread."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from modelkiln_serve.engines.base import Engine, ImagePrompt, Sampling
from modelkiln_serve.engines.schemas import Checker
from modelkiln_serve.worker.messages import EngineRequest
from modelkiln_serve.worker.prompts import (
    check_length,
    check_token_ids,
    first_tokens,
    prompt_ids,
    slice_counts,
    tokens_beyond,
    too_long,
)


class Prepared(NamedTuple):
    """A request's tokenized prompts and compiled sampling settings, ready to be queued."""

    prompts: list[list[int] | ImagePrompt]
    """Token ids, or an ImagePrompt that only the thread that steps the engine can tokenize."""
    sampling: Sampling
    estimate: int | None = None
    """The answer to a request for a count, if the prompt is far too long to tokenize whole."""
    echoes: Sequence[str] = ()
    """The text of each prompt, if the replies are to start with it."""


def prepare(request: EngineRequest, engine: Engine, context: int) -> Prepared:
    prompts: list[list[int] | ImagePrompt] = []
    for prompt in request.prompts:
        if count := tokens_beyond(prompt, engine.tokenizer, context):
            if isinstance(prompt, list):
                raise too_long(f"{count} tokens", context, request.param)
            if not request.counts_only:
                raise too_long(f"at least {count} tokens", context, request.param)
            return Prepared([], request.sampling, sum(slice_counts(prompt, engine.tokenizer)))
        if isinstance(prompt, ImagePrompt) and engine.steps_to_count_images:
            prompts.append(prompt)
        else:
            prompts.append(checked_ids(prompt, request, engine, context))
    if request.counts_only:
        return Prepared(prompts, request.sampling)
    check_token_ids(list(request.sampling.logit_bias), engine.tokenizer, "logit_bias")
    prediction = first_tokens(request.prediction, engine.tokenizer, context)
    sampling = engine.prepare(replace(request.sampling, prediction=prediction))
    if request.prefixes and request.prefixes.unconstrained and sampling.json_schema is not None:
        Checker.of(sampling.json_schema)  # It is kept, so that no step waits for it.
    echoes = [engine.tokenizer.decode(p) for p in prompts if request.echo and isinstance(p, list)]
    return Prepared(prompts, sampling, echoes=echoes)


def checked_ids(
    prompt: str | list[int] | ImagePrompt, request: EngineRequest, engine: Engine, context: int
) -> list[int]:
    ids = prompt_ids(prompt, engine, chat=request.chat)
    if not request.counts_only:
        check_length(ids, context, request.param)
    return ids
