"""A job: scores a text with the source in float32."""

import json
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from modelkiln.source.describe_tokenizer import load_tokenizer, render
from modelkiln.source.model import SourceModel
from modelkiln.source.outputs import TOP_TOKENS, WINDOW_TOKENS, ReferenceLogprobs, split_at_switch
from modelkiln.source.prompts import quality_texts
from modelkiln.source.spec import SourceSpec
from modelkiln_serve.common.errors import InputError

_FEWEST_TOKENS = 48
_MOST_WINDOWS = 16
_DEEP_ROWS = 256
# The deep window's early positions, whose KL is the baseline for that of the deep ones.
_SHALLOW_ROWS = np.arange(8, WINDOW_TOKENS, 4)


def _windows(tokenizer: Any, kind: str, text: str, length: int) -> list[list[int]]:
    if kind == "chat":
        messages = json.loads(text)
        if tokenizer.chat_template:
            prompt = render(tokenizer, messages, reply_next=False)
            return [tokenizer.encode(prompt, add_special_tokens=False)[:length]]
        text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    bos = tokenizer.bos_token_id
    start = [bos] if tokenizer.encode("a")[0] == bos else []
    ids, step = tokenizer.encode(text, add_special_tokens=False), length - len(start)
    windows = [start + ids[i : i + step] for i in range(0, len(ids), step)]
    windows = [window for window in windows if len(window) >= _FEWEST_TOKENS]
    if not windows:
        raise InputError(f"gates.text has {len(ids)} tokens; it needs at least {_FEWEST_TOKENS}")
    if kind != "text":
        return windows[:1]
    return windows[:: -(-len(windows) // _MOST_WINDOWS)]


def _deep_window(tokenizer: Any, depth: int) -> list[int]:
    """Repeats the built-in texts up to `depth` tokens, so that distant context matters."""
    windows = [_windows(tokenizer, *text, WINDOW_TOKENS)[0] for text in quality_texts(None)]
    first, *rest = windows
    return list(islice(chain(first, cycle(t for w in [*rest, first] for t in w[1:])), depth))


class _Scored(NamedTuple):
    next_logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]


def _scored(model: SourceModel, window: list[int], rows: list[int]) -> _Scored:
    logprobs = model.logprobs(window, rows)
    following = logprobs.gather(1, model.tensor(window).roll(-1)[rows, None])[:, 0]
    top = logprobs.topk(min(TOP_TOKENS, logprobs.shape[-1] - 1))
    return _Scored(*(part.cpu().numpy() for part in (following, top.indices.int(), top.values)))


def _joined(parts: list[_Scored]) -> _Scored:
    return _Scored(*map(np.concatenate, zip(*parts, strict=True)))


@torch.no_grad()  # type: ignore[untyped-decorator]
def score(spec: SourceSpec, texts: list[tuple[str, str]], output: Path, depth: int = 0) -> None:
    """Scores these pairs of kind and text, and a few places of a window that reaches `depth`."""
    tokenizer, model = load_tokenizer(spec.folder, spec.trust_remote_code), SourceModel.open(spec)
    switch = spec.info.shape.rope_switch or spec.info.shape.max_context
    length = min(WINDOW_TOKENS, spec.info.shape.max_context, switch)
    windows = [(kind, w) for kind, text in texts for w in _windows(tokenizer, kind, text, length)]
    wanted = [(window, list(range(len(window)))) for _, window in windows]
    if depth > WINDOW_TOKENS:
        rows = np.unique(np.geomspace(WINDOW_TOKENS, depth - 1, _DEEP_ROWS).round().astype(int))
        long, rows = _deep_window(tokenizer, depth), np.concatenate([_SHALLOW_ROWS, rows])
        wanted += split_at_switch(long, rows, switch)
    scored = model.run([partial(_scored, model, *each) for each in wanted])
    deep = {}
    if depth > WINDOW_TOKENS:
        _, top_ids, top_logprobs = _joined(scored[len(windows) :])
        deep = {
            "deep_tokens": np.array(long, np.int32),
            "deep_rows": rows,
            "deep_top_ids": top_ids,
            "deep_top_logprobs": top_logprobs,
        }
    ReferenceLogprobs(
        kinds=np.array([kind for kind, _ in windows]),
        lengths=np.array([len(window) for _, window in windows]),
        tokens=np.array([token for _, window in windows for token in window], dtype=np.int32),
        **_joined(scored[: len(windows)])._asdict(),
        **deep,
    ).save(output)
