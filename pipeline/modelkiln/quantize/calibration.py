"""Makes windows of token ids to calibrate on: from a file, or sampled from the model."""

import json
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from modelkiln.quantize.inputs import (
    BUILT_IN_TEXT,
    Document,
    Windows,
    read_documents,
    window_length,
)
from modelkiln.source.decoding import Completion, Decoder, open_decoder
from modelkiln.source.spec import SourceSpec, StandIn
from modelkiln.stages.children import report_progress
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.engines.base import Sampling

OPENINGS = Path(__file__).with_name("openings.json")
# Bounds on the sampling batch. A decoding step reads every weight however few rows it has, so a
# very small batch saves nothing.
_FEWEST_SAMPLED, _MOST_SAMPLED = 8, 64
_MIX = (
    *("documents", "random", "requests", "documents", "problems"),
    *("documents", "random", "requests", "documents", "calls"),
)


def _tokenizer(source: SourceSpec) -> Any:
    return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)


def _token_ids(tokenizer: Any, document: Document, path: Path) -> list[int]:
    if isinstance(document, str):
        return list(tokenizer(document)["input_ids"])
    problem = f"{path} holds chats, and this model has no chat template; use plain text"
    if tokenizer.chat_template:
        try:
            return list(tokenizer.apply_chat_template(document)["input_ids"])
        except (TemplateError, TypeError) as error:
            problem = f"the model's chat template refuses a chat in {path}: {error}"
    if path != BUILT_IN_TEXT:
        raise InputError(problem)
    return _token_ids(tokenizer, "\n\n".join(turn["content"] for turn in document), path)


def _pack(documents: Iterable[list[int]], start: list[int], length: int) -> Windows:
    """Joins and cuts documents into windows of `length` tokens.

    Each window begins as a real prompt could: at a document's start, or with the `start` tokens.
    """
    windows: Windows = []
    window: list[int] = []
    for ids in documents:
        if len(window) > len(start) and len(window) + len(ids) > length:
            windows.append((window + ids)[:length])
            window = []
        window = window if len(window) > len(start) else []
        for token in ids:
            window.append(token)
            if len(window) == length:
                windows.append(window)
                window = list(start)
    return windows


def file_windows(source: SourceSpec, path: Path, count: int) -> Windows:
    """Tokenizes a calibration file, and returns up to `count` windows spread evenly over it."""
    tokenizer, length = _tokenizer(source), window_length(source.info)
    documents = [_token_ids(tokenizer, document, path) for document in read_documents(path)]
    if not (windows := _pack(documents, tokenizer("")["input_ids"][:1], length)):
        raise InputError(
            f"the calibration text {path} has {sum(map(len, documents))} tokens; give at least "
            f"{length}, and thousands for a good result"
        )
    count = min(count, len(windows))
    return [windows[index * len(windows) // count] for index in range(count)]


def _chat_prompt(tokenizer: Any, opening: str | dict[str, Any]) -> list[int]:
    """Puts a request through the chat template, with its tool if it has one."""
    request = opening if isinstance(opening, str) else opening["request"]
    chat = [{"role": "user", "content": request}]
    render = partial(tokenizer.apply_chat_template, chat, add_generation_prompt=True)
    if isinstance(opening, dict):
        # A template may refuse tools, and the request is then an ordinary one.
        with suppress(TemplateError, TypeError):
            return list(render(tools=[{"type": "function", "function": opening["tool"]}]).input_ids)
    return list(render().input_ids)


def openings(tokenizer: Any, chance: random.Random) -> Iterator[list[int]]:
    """Yields prompts of each kind in `_MIX` in turn. Only a chat model is given the chats."""
    texts = json.loads(OPENINGS.read_text(encoding="utf-8"))
    shuffled = {kind: cycle(chance.sample(each, len(each))) for kind, each in texts.items()}
    start = tokenizer("")["input_ids"][:1]
    for kind in cycle(_MIX):
        if kind == "random":
            yield [*start, chance.randrange(tokenizer.vocab_size)]
        elif kind == "documents":
            yield tokenizer(next(shuffled[kind]))["input_ids"]
        elif tokenizer.chat_template:
            yield _chat_prompt(tokenizer, next(shuffled[kind]))


def sample_documents(
    decoder: Decoder, prompts: list[list[int]], length: int, chance: random.Random
) -> list[list[int]]:
    """Continues each prompt to its stop token, or to `length` tokens in all.

    The temperature is 1, with no cut-off, since real text is full of unlikely tokens too.
    """
    prompts = [prompt[-length * 7 // 8 :] for prompt in prompts]
    made = [
        Completion(prompt, length - len(prompt), Sampling(seed=chance.randrange(2**31)))
        for prompt in prompts
    ]
    decoder.complete(made, advance=lambda *_: None)
    return [
        prompt + each.ids + ([] if each.stop is None else [each.stop])
        for prompt, each in zip(prompts, made, strict=True)
    ]


def sampled_windows(source: SourceSpec, stand_in: StandIn | None, count: int, seed: int) -> Windows:
    """Samples `count` windows of calibration text from the model itself."""
    tokenizer, length, chance = _tokenizer(source), window_length(source.info), random.Random(seed)
    decoder = open_decoder(source, stand_in, length, _MOST_SAMPLED)
    start, prompts = tokenizer("")["input_ids"][:1], openings(tokenizer, chance)
    whole: Windows = []
    short: list[list[int]] = []
    while (done := len(windows := whole + _pack(short, start, length))) < count:
        asked = list(islice(prompts, min(max(count - done, _FEWEST_SAMPLED), _MOST_SAMPLED)))
        report_progress(done, count)
        for document in sample_documents(decoder, asked, length, chance):
            (whole if len(document) == length else short).append(document)
    windows = chance.sample(windows, count)
    # Rotate every third window to start in mid-sentence, as text does after a shifted or cut
    # context.
    for window in windows[::3]:
        cut = chance.randrange(len(start), length)
        window[len(start) :] = window[cut:] + window[len(start) : cut]
    return windows
