"""Records what the source's tokenizer and chat template do. It runs inside jobs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from modelkiln.source import prompts
from modelkiln.source.reference import ChatCase, TextCase, TokenizerFacts
from modelkiln.source.small_files import STOP_TOKENS_FILE
from modelkiln.source.weight_files import SourceError
from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.task import TaskConfig

_MARKER = "Marker"
_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")

Encode = Callable[[str, bool], list[list[int]]]


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    # Without these files transformers makes an empty tokenizer, and says nothing.
    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        raise SourceError("the model has no tokenizer.json or other vocabulary; save it there too")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise SourceError(f"the tokenizer files cannot be loaded: {str(error)[:300]}") from error


def _apply(tokenizer: Any, messages: list[dict[str, Any]], reply_next: bool) -> str:
    options = {"add_generation_prompt": reply_next, "strftime_now": prompts.fixed_date}
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))


def _as_the_template_wants(tokenizer: Any, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Wraps each content in a list of typed parts, if the template drops plain text.

    Some vision models' templates do that.
    """
    with suppress(Exception):
        if _MARKER in _apply(tokenizer, [{"role": "user", "content": _MARKER}], True):
            return messages
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


def render(tokenizer: Any, messages: list[dict[str, Any]], *, reply_next: bool = True) -> str:
    return _apply(tokenizer, _as_the_template_wants(tokenizer, messages), reply_next)


def _encoder(tokenizer: Any, literal: Any) -> Encode:
    """Returns a function that gives transformers' ids for a text, and `literal`'s if they differ.

    `literal` is tokenizer.json as it is written; transformers rebuilds parts of it.
    """
    if literal:
        literal.no_padding()
        literal.no_truncation()

    def encode(text: str, add_special: bool) -> list[list[int]]:
        ids = tokenizer.encode(text, add_special_tokens=add_special)
        other = literal.encode(text, add_special_tokens=add_special).ids if literal else ids
        return [ids] if other == ids else [ids, other]

    return encode


def _literal(folder: Path) -> Any:
    file = folder / "tokenizer.json"
    return Tokenizer.from_file(str(file)) if file.is_file() else None


def encode_texts(folder: Path, trust_remote_code: bool, texts: list[str]) -> list[TextCase]:
    encode = _encoder(load_tokenizer(folder, trust_remote_code), _literal(folder))
    return [TextCase(text=text, ids=encode(text, False)) for text in texts]


def _chats(tokenizer: Any, encode: Encode) -> list[ChatCase]:
    cases, refusal = [], None
    for messages in prompts.CHATS:
        try:
            prompt = render(tokenizer, messages)
        except Exception as error:  # Some templates rightly refuse a system message.
            refusal = error
        else:
            typed = _as_the_template_wants(tokenizer, messages)
            cases.append(ChatCase(messages=typed, prompt=prompt, ids=encode(prompt, False)))
    if not cases:
        raise SourceError(f"the chat template cannot render a chat: {refusal}")
    return cases


def _end_of_turn(tokenizer: Any) -> int | None:
    """Finds the special token that the template writes straight after an assistant's reply."""
    messages = [*prompts.CHATS[0], {"role": "assistant", "content": _MARKER}]
    _, found, tail = render(tokenizer, messages, reply_next=False).rpartition(_MARKER)
    markers = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    ids = tokenizer.encode(tail, add_special_tokens=False) if found else []
    first = next((token for token in ids if tokenizer.decode([token]).strip()), None)
    return first if first in markers else None


def _listed_stops(folder: Path, config: Any, tokenizer: Any) -> list[int]:
    generation = read_optional_json(folder / "generation_config.json")
    # transformers stops on the generation config's tokens, and else on the model config's.
    named = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
    if chosen := read_optional_json(folder / STOP_TOKENS_FILE).get("tokens"):
        vocabulary = tokenizer.get_vocab()
        if unknown := [text for text in chosen if text not in vocabulary]:
            raise InputError(f"stop_tokens: {unknown[0]!r} is not one token of the vocabulary")
        named = [vocabulary[text] for text in chosen]
    ids = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    return list(dict.fromkeys(t for t in ids if isinstance(t, int) and 0 <= t < len(tokenizer)))


def describe_tokenizer(
    folder: Path, config: Any, task_config: TaskConfig, trust_remote_code: bool
) -> TokenizerFacts:
    tokenizer, literal = load_tokenizer(folder, trust_remote_code), _literal(folder)
    encode = _encoder(tokenizer, literal)
    texts = [TextCase(text=text, ids=encode(text, False)) for text in prompts.COMMON_TEXTS]
    texts += [
        TextCase(text=text, ids=encode(text, False), rare=True) for text in prompts.RARE_TEXTS
    ]
    first = prompts.COMMON_TEXTS[0]
    # A reranker's special tokens are put in by the server, around a pair; `quality` proves those.
    if task_config.task != "rerank":
        texts.append(TextCase(text=first, ids=encode(first, True), add_special=True))
    template = None if task_config.is_encoder else tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    chats = _chats(tokenizer, encode) if template else []
    stops = [] if task_config.is_encoder else _listed_stops(folder, config, tokenizer)
    end = _end_of_turn(tokenizer) if template else None
    special = tokenizer.eos_token or ""
    unlisted = end is not None and end not in stops
    return TokenizerFacts(
        size=max(max(t.get_vocab().values()) for t in (tokenizer, literal or tokenizer)) + 1,
        texts=texts,
        template=template,
        chats=chats,
        stop_ids=[*stops, end] if unlisted and end is not None else stops,
        end_of_turn=end,
        unlisted_end_of_turn=tokenizer.decode([end]) if unlisted else None,
        marks_after_special=encode(special + first, False)[0][bool(special) :] == texts[0].ids[0],
    )
