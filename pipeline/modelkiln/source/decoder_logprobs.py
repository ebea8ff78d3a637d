"""A job: scores a text with the source in float32, holding one module at a time in it."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.source.describe_tokenizer import load_tokenizer, render
from modelkiln.source.outputs import TOP_TOKENS, ReferenceLogprobs
from modelkiln.source.reference import ModelInfo
from modelkiln.source.weights import load_model
from modelkiln.stages.children import report_progress
from modelkiln_serve.common.errors import InputError

_WINDOW_TOKENS = 256
_FEWEST_TOKENS = 48
_MOST_WINDOWS = 16


def compute_in_float32(model: Any) -> None:
    """A float32 copy of the whole model would need twice the checkpoint's memory."""
    stored: dict[Any, Any] = {}

    # Linear layers take turns in one buffer a shape, since fresh memory costs more than the copy.
    buffer = cache(lambda shape: torch.empty(shape))

    def widen(module: Any, _: Any) -> None:
        for parameter in module.parameters(recurse=False):
            stored[parameter] = narrow = parameter.data
            is_matrix = type(module) is torch.nn.Linear and narrow.dim() == 2
            copies = is_matrix and narrow.dtype != torch.float32
            parameter.data = buffer(narrow.shape).copy_(narrow) if copies else narrow.float()

    def restore(module: Any, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = stored.pop(parameter, parameter.data)

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)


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


def score(
    folder: Path,
    texts: list[tuple[str, str]],
    info: ModelInfo,
    trust_remote_code: bool,
    output: Path,
) -> None:
    """`texts` are pairs of kind and text. A built-in one gives one window."""
    tokenizer, model = (
        load_tokenizer(folder, trust_remote_code),
        load_model(folder, trust_remote_code),
    )
    compute_in_float32(model)
    length = min(_WINDOW_TOKENS, info.shape.max_context)
    windows = [(kind, w) for kind, text in texts for w in _windows(tokenizer, kind, text, length)]
    following, top_ids, top_logprobs = [], [], []
    for number, (_, window) in enumerate(windows):
        report_progress(number, len(windows))
        ids = torch.tensor([window])
        with torch.no_grad():
            logprobs = model(ids, use_cache=False).logits[0].float().log_softmax(-1)
        top = logprobs.topk(min(TOP_TOKENS, logprobs.shape[-1] - 1))
        following.append(logprobs.gather(1, ids[0].roll(-1)[:, None])[:, 0].numpy())
        top_ids.append(top.indices.int().numpy())
        top_logprobs.append(top.values.numpy())
    ReferenceLogprobs(
        kinds=np.array([kind for kind, _ in windows]),
        lengths=np.array([len(window) for _, window in windows]),
        tokens=np.array([token for _, window in windows for token in window], dtype=np.int32),
        next_logprobs=np.concatenate(following),
        top_ids=np.concatenate(top_ids),
        top_logprobs=np.concatenate(top_logprobs),
    ).save(output)
