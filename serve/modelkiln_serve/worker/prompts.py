"""Tokenizes a prompt, and refuses one that the model cannot take."""

from collections.abc import Iterator
from itertools import chain, islice

from modelkiln_serve.engines.base import Engine, ImagePrompt, RefusedError, Tokenizer

Prompt = str | list[int] | ImagePrompt

# Some tokenizers take quadratic time, so a long text is first counted in slices.
SLICE_CHARACTERS = 4096
# More tokens than a cut between two slices can add.
_CUT_TOKENS = 32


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
