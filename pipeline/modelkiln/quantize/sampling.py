"""Calibration text that the model writes itself, from openings on many subjects."""

import itertools
import json
import random
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

from modelkiln.quantize.decoder import Decoder
from modelkiln.source.decoding import one_token_steps
from modelkiln.stages.children import report_progress
from modelkiln_serve.common.host_memory import host_memory

OPENINGS = Path(__file__).with_name("openings.json")
_BATCH = 64
_CACHE_ARGUMENTS = ("past_key_values", "cache_params")


class _ReservedLayer(DynamicLayer):  # type: ignore[misc]
    """Writes into room reserved once; the stock layer copies the whole cache for each token."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.room: list[torch.Tensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        start = self.get_seq_length()
        if not self.room:
            self.lazy_initialization(keys, values)
            self.room = [
                new.new_empty(*new.shape[:2], self.length, new.shape[3]) for new in (keys, values)
            ]
        end = start + keys.shape[2]
        self.room[0][:, :, start:end], self.room[1][:, :, start:end] = keys, values
        self.keys, self.values = (room[:, :, :end] for room in self.room)
        return self.keys, self.values


def _openings(tokenizer: Any, chance: random.Random) -> Iterator[list[int]]:
    """Half are documents, a quarter chats, and a quarter start from any word at all."""
    texts = json.loads(OPENINGS.read_text(encoding="utf-8"))
    documents, requests = (
        itertools.cycle(chance.sample(texts[kind], len(texts[kind])))
        for kind in ("documents", "requests")
    )
    start = tokenizer("")["input_ids"][:1]
    while True:
        yield tokenizer(next(documents))["input_ids"]
        yield [*start, chance.randrange(tokenizer.vocab_size)]
        yield tokenizer(next(documents))["input_ids"]
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": next(requests)}]
            yield tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def _has_plain_cache(decoder: Decoder) -> bool:
    """Every kind of recurrent layer has a short convolution."""
    return not any(isinstance(module, torch.nn.Conv1d) for module in decoder.layers.modules())


def _batch_size(decoder: Decoder, length: int) -> int:
    config = decoder.config
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    width *= getattr(config, "num_key_value_heads", None) or heads
    row_bytes = 2 * width * len(decoder.layers) * length * decoder.dtype.itemsize
    # A step reads every weight however few its rows, so the KV cache gets a good share of memory.
    return int(max(8, min(_BATCH, host_memory() // 5 // row_bytes)))


def draw(probabilities: torch.Tensor) -> torch.Tensor:
    """One token for each row. `multinomial` draws a number for every token of the vocabulary."""
    cumulative = probabilities.cumsum(-1)
    draws = torch.rand(len(cumulative), 1).to(cumulative.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)[:, 0].clamp_(max=cumulative.shape[1] - 1)


def _sample_batch(
    decoder: Decoder, rows: int, length: int, openings: Iterator[list[int]], stops: set[int]
) -> list[list[int]]:
    """Openings are fed a token a step like sampled text, so that no row needs padding."""
    cache = {}
    if _has_plain_cache(decoder):
        cache = {"past_key_values": Cache(layers=[_ReservedLayer(length) for _ in decoder.layers])}
    waiting = [deque(next(openings)) for _ in range(rows)]
    written = [[opening.popleft()] for opening in waiting]
    for _ in range(length - 1):
        last = torch.tensor([row[-1:] for row in written], device=decoder.device)
        output = decoder.model(last, use_cache=True, **cache)
        cache = {name: output[name] for name in _CACHE_ARGUMENTS if name in output}
        tokens = draw(output.logits[:, -1].softmax(-1, dtype=torch.float32))
        for row, opening, token in zip(written, waiting, tokens.tolist(), strict=True):
            if not opening and token in stops:
                opening.extend([token, *next(openings)])
            row.append(opening.popleft() if opening else token)
    return written


def sample_rows(
    decoder: Decoder, tokenizer: Any, count: int, length: int, seed: int
) -> list[list[int]]:
    """Sampled at temperature 1 with no cut-off: real text is full of unlikely tokens too."""
    torch.manual_seed(seed)
    openings = _openings(tokenizer, random.Random(seed))
    ends = decoder.model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    batch = _batch_size(decoder, length)
    rows: list[list[int]] = []
    with torch.no_grad(), decoder.streaming(), one_token_steps(decoder.model):
        while len(rows) < count:
            report_progress(len(rows), count)
            rows += _sample_batch(decoder, min(batch, count - len(rows)), length, openings, stops)

    return rows
