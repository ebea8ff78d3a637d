"""Tokenizes a prompt, and refuses one that the model cannot take."""

from modelkiln_serve.engines.base import Engine, ImagePrompt, RefusedError, Tokenizer


def prompt_ids(
    prompt: str | list[int] | ImagePrompt, engine: Engine, context: int, *, chat: bool
) -> list[int]:
    tokenizer, param = engine.tokenizer, "messages" if chat else "prompt"
    if not isinstance(prompt, list):
        # Tokenizing holds up every running reply, so what cannot possibly fit is not tokenized.
        characters = len(prompt) if isinstance(prompt, str) else sum(map(len, prompt.texts))
        fewest = characters // tokenizer.longest_token_bytes
        if fewest >= context:
            raise _too_long(f"at least {fewest} tokens", context, param)
    if isinstance(prompt, ImagePrompt):
        ids = engine.image_prompt_ids(prompt)
    elif isinstance(prompt, str):
        bos = tokenizer.chat_format.special_tokens.get("bos_token")
        has_own_bos = chat or bool(bos and prompt.startswith(bos))
        ids = tokenizer.encode(prompt, add_special=not has_own_bos)
    else:
        ids = prompt
        check_token_ids(ids, tokenizer, param)
    if not ids:
        raise RefusedError("The prompt has no tokens.", param)
    if len(ids) >= context:
        in_images = sum(token < 0 for token in ids)
        share = f" ({in_images} of them for images)" if in_images else ""
        raise _too_long(f"{len(ids)} tokens{share}", context, param)
    return ids


def check_token_ids(ids: list[int], tokenizer: Tokenizer, param: str) -> None:
    for token in ids:
        if not 0 <= token < tokenizer.size:
            message = f"Token {token} in {param} is not from 0 to {tokenizer.size - 1}."
            raise RefusedError(message, param)


def _too_long(count: str, context: int, param: str) -> RefusedError:
    return RefusedError(
        f"The prompt has {count}, and this model's context is {context} tokens, prompt "
        "and reply together. Shorten the prompt, or raise serve.context.",
        param,
        "context_length_exceeded",
    )
