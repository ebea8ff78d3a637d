"""Tokenizes a request, refuses a prompt that the model cannot take, and compiles the schema.

That is slow, and may run on any thread.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from modelkiln_serve.engines.base import Engine, ImagePrompt, RefusedError, Sampling, Tokenizer
from modelkiln_serve.engines.schemas import Checker
from modelkiln_serve.worker.messages import EngineRequest

Prompt = str | list[int] | ImagePrompt

# Some tokenizers take quadratic time, so a long text is first counted in slices.
SLICE_CHARACTERS = 4096
# An upper bound on the tokens that a cut between two slices can add.
_CUT_TOKENS = 32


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
    """Tokenizes and checks a request's prompts, and compiles its sampling settings."""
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
        Checker.of(sampling.json_schema)  # Compiled and cached now, so that no step waits.
    echoes = [engine.tokenizer.decode(p) for p in prompts if request.echo and isinstance(p, list)]
    return Prepared(prompts, sampling, echoes=echoes)


def checked_ids(prompt: Prompt, request: EngineRequest, engine: Engine, context: int) -> list[int]:
    """Tokenizes a prompt, and refuses it if it is empty or leaves no room for a reply."""
    ids = prompt_ids(prompt, engine, chat=request.chat)
    if not request.counts_only:
        check_length(ids, context, request.param)
    return ids


def size_of(prompt: Prompt) -> int:
    """Returns a prompt's length in characters, or in tokens if it is a list of ids."""
    return sum(map(len, prompt.texts)) if isinstance(prompt, ImagePrompt) else len(prompt)


def tokens_beyond(prompt: Prompt, tokenizer: Tokenizer, context: int) -> int | None:
    """Returns a lower bound of the prompt's tokens if that already fills the context, else None.

    It stops tokenizing as soon as the bound reaches the context.
    """
    if isinstance(prompt, list):
        return len(prompt) if len(prompt) >= context else None
    if (fewest := size_of(prompt) // tokenizer.longest_token_bytes) >= context:
        return fewest
    fewest = 0
    for count in slice_counts(prompt, tokenizer) if size_of(prompt) > SLICE_CHARACTERS else ():
        if (fewest := fewest + count - _CUT_TOKENS) >= context:
            return fewest
    return None


def _slice_ids(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    for start in range(0, len(text), SLICE_CHARACTERS):
        yield tokenizer.encode(text[start : start + SLICE_CHARACTERS], add_special=False)


def slice_counts(prompt: str | ImagePrompt, tokenizer: Tokenizer) -> Iterator[int]:
    """Yields the token count of each slice of a prompt's text."""
    for text in [prompt] if isinstance(prompt, str) else prompt.texts:
        yield from map(len, _slice_ids(text, tokenizer))


def first_tokens(text: str, tokenizer: Tokenizer, count: int) -> tuple[int, ...]:
    """Tokenizes just enough slices of a text to return its first `count` tokens.

    The ids are not exact where two slices meet.
    """
    return tuple(islice(chain.from_iterable(_slice_ids(text, tokenizer)), count))


def prompt_ids(prompt: Prompt, engine: Engine, *, chat: bool) -> list[int]:
    tokenizer = engine.tokenizer
    if isinstance(prompt, ImagePrompt):
        return engine.image_prompt_ids(prompt)
    if isinstance(prompt, str):
        bos = tokenizer.chat_format.special_tokens.get("bos_token")
        has_own_bos = chat or bool(bos and prompt.startswith(bos))
        return tokenizer.encode(prompt, add_special=not has_own_bos)
    check_token_ids(prompt, tokenizer, "prompt")
    return prompt


def check_length(ids: list[int], context: int, param: str) -> None:
    if not ids:
        raise RefusedError("The prompt has no tokens.", param)
    if len(ids) >= context:
        in_images = sum(token < 0 for token in ids)
        share = f" ({in_images} of them for images)" if in_images else ""
        raise too_long(f"{len(ids)} tokens{share}", context, param)


def check_token_ids(ids: list[int], tokenizer: Tokenizer, param: str) -> None:
    for token in ids:
        if not 0 <= token < tokenizer.size:
            message = f"Token {token} in {param} is not from 0 to {tokenizer.size - 1}."
            raise RefusedError(message, param)


def too_long(count: str, context: int, param: str) -> RefusedError:
    # LiteLLM and others know an overflow by OpenAI's words.
    return RefusedError(
        f"The prompt has {count}. This model's maximum context length is {context} tokens, prompt "
        "and reply together. Shorten the prompt, or raise serve.context.",
        param,
        "context_length_exceeded",
    )
