"""A job: scores a text with the source in float32, holding one module at a time in it."""

import json
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.source.describe_tokenizer import load_tokenizer, render
from modelkiln.source.outputs import TOP_TOKENS, WINDOW_TOKENS, ReferenceLogprobs
from modelkiln.source.precision import compute_in_float32
from modelkiln.source.prompts import quality_texts
from modelkiln.source.reference import ModelInfo
from modelkiln.source.weights import load_model, needs_cache
from modelkiln.stages.children import report_progress
from modelkiln_serve.common.errors import InputError

_FEWEST_TOKENS = 48
_MOST_WINDOWS = 16
_DEEP_ROWS = 256
# They tell what this text costs before any depth can matter.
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
    """The built-in texts over and over, so that what lies far back matters."""
    windows = [_windows(tokenizer, *text, WINDOW_TOKENS)[0] for text in quality_texts(None)]
    first, *rest = windows
    return list(islice(chain(first, cycle(t for w in [*rest, first] for t in w[1:])), depth))


def _logprobs(model: Any, window: list[int], rows: list[int]) -> Any:
    with torch.no_grad():
        logits = model(
            torch.tensor([window]), use_cache=needs_cache(model), logits_to_keep=torch.tensor(rows)
        )
    # A model that does not know `logits_to_keep` gives every row.
    kept = logits.logits[0]
    return (kept if len(kept) == len(rows) else kept[rows]).float().log_softmax(-1)


def score(
    folder: Path,
    texts: list[tuple[str, str]],
    info: ModelInfo,
    trust_remote_code: bool,
    output: Path,
    depth: int = 0,
) -> None:
    """`texts` are pairs of kind and text. One more window, sparsely scored, reaches to `depth`."""
    tokenizer = load_tokenizer(folder, trust_remote_code)
    compute_in_float32(model := load_model(folder, trust_remote_code))
    length = min(WINDOW_TOKENS, info.shape.max_context)
    windows = [(kind, w) for kind, text in texts for w in _windows(tokenizer, kind, text, length)]
    tokens = [token for _, window in windows for token in window]
    following, tops, done = [], [], 0
    for _, window in windows:
        logprobs = _logprobs(model, window, list(range(len(window))))
        following.append(logprobs.gather(1, torch.tensor(window).roll(-1)[:, None])[:, 0].numpy())
        tops.append(logprobs.topk(min(TOP_TOKENS, logprobs.shape[-1] - 1)))
        report_progress(done := done + len(window), len(tokens) + depth)
    deep = {}
    if depth > WINDOW_TOKENS:
        rows = np.unique(np.geomspace(WINDOW_TOKENS, depth - 1, _DEEP_ROWS).round().astype(int))
        window = _deep_window(tokenizer, depth)
        # A pass of their own, since LongRoPE changes the start of a long window too.
        shallow = _logprobs(model, window[:WINDOW_TOKENS], _SHALLOW_ROWS.tolist())
        both = torch.cat([shallow, _logprobs(model, window, rows.tolist())])
        top, rows = both.topk(tops[0].values.shape[1]), np.concatenate([_SHALLOW_ROWS, rows])
        deep = {"deep_tokens": np.array(window, np.int32), "deep_rows": rows}
        deep |= {"deep_top_ids": top.indices.int().numpy(), "deep_top_logprobs": top.values.numpy()}
    ReferenceLogprobs(
        kinds=np.array([kind for kind, _ in windows]),
        lengths=np.array([len(window) for _, window in windows]),
        tokens=np.array(tokens, dtype=np.int32),
        next_logprobs=np.concatenate(following),
        top_ids=np.concatenate([top.indices.int().numpy() for top in tops]),
        top_logprobs=np.concatenate([top.values.numpy() for top in tops]),
        **deep,
    ).save(output)
