"""A job: the source's greedy replies to many questions, decoded as one batch."""

import inspect
import time
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch

from modelkiln.source.decoding import one_token_steps
from modelkiln.source.describe_tokenizer import load_tokenizer, render
from modelkiln.source.precision import compute_quickly
from modelkiln.source.reference import ModelInfo
from modelkiln.source.replies import Question, SourceReplies, WholeReply, loops
from modelkiln.source.weights import load_model
from modelkiln.stages.children import report_progress
from modelkiln_serve.chat.reasoning import THINK_END, THINK_START

_MAX_TOKENS = 112
_SECONDS = 300
# A model that has ended no reply by then is a base model, of which a few replies tell enough.
_BASE_MODEL_STEPS, _BASE_MODEL_REPLIES = 64, 12


class _Batch:
    """Rows that decode together, of which a finished one leaves and costs no more.

    The prompts' common start is prefilled once, and the rest is fed a token a step. So no row
    needs padding, which not every architecture can ignore.
    """

    def __init__(self, model: Any, prompts: list[list[int]]) -> None:
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        self.model, self.rows, self.cache = model, list(range(len(prompts))), None
        self.waiting = [deque(prompt[shared:]) for prompt in prompts]
        # Mamba's family has a name of its own for the cache.
        has_own = "cache_params" in inspect.signature(model.forward).parameters
        self._name = "cache_params" if has_own else "past_key_values"
        if shared:
            self.cache = model(torch.tensor([prompts[0][:shared]]), use_cache=True)[self._name]
            self.cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long))

    def step(self) -> Iterator[tuple[int, int]]:
        """The new token of each row that is past its prompt."""
        ids = torch.tensor([[self.waiting[row].popleft()] for row in self.rows])
        output = self.model(ids, use_cache=True, **{self._name: self.cache})
        self.cache = output[self._name]
        tokens = output.logits[:, -1].float().numpy().argmax(-1).tolist()
        for row, token in zip(self.rows, tokens, strict=True):
            if not self.waiting[row]:
                self.waiting[row].append(token)
                yield row, token

    def keep(self, rows: list[int]) -> None:
        if rows and rows != self.rows and self.cache is not None:
            self.cache.reorder_cache(torch.tensor([self.rows.index(row) for row in rows]))
        self.rows = rows


def _reply(prompt: str, text: str, ended: bool) -> WholeReply:
    reasons = prompt.rstrip().endswith(THINK_START) or text.lstrip().startswith(THINK_START)
    return WholeReply(
        text=text, answer=text.partition(THINK_END)[2] if reasons else text, ended=ended
    )


@torch.inference_mode()  # type: ignore[untyped-decorator]
def answer(
    folder: Path, questions: list[Question], info: ModelInfo, trust_remote_code: bool
) -> SourceReplies:
    """A slow machine gets shorter replies, so that the time is bounded."""
    tokenizer, is_chat = load_tokenizer(folder, trust_remote_code), bool(info.tokenizer.template)
    prompts = [
        render(tokenizer, [{"role": "user", "content": q.text}]) if is_chat else q.as_plain_prompt
        for q in questions
    ]
    ids = [tokenizer.encode(prompt, add_special_tokens=not is_chat) for prompt in prompts]
    batch = _Batch(compute_quickly(load_model(folder, trust_remote_code)), ids)
    longest, deadline = max(map(len, ids)), time.monotonic() + _SECONDS
    most, steps = min(_MAX_TOKENS, info.shape.max_context - longest), 0
    made: dict[int, list[int]] = {row: [] for row in batch.rows}
    ended: set[int] = set()

    def reply(row: int) -> WholeReply:
        text = tokenizer.decode(made[row], skip_special_tokens=True)
        return _reply(prompts[row], text, row in ended)

    with one_token_steps(batch.model):
        while batch.rows and time.monotonic() < deadline:
            for row, token in batch.step():
                if token in info.tokenizer.stop_ids:
                    ended.add(row)
                else:
                    made[row].append(token)
            steps += 1
            if steps == _BASE_MODEL_STEPS and not ended and not reply(0).is_still_reasoning:
                made = dict(list(made.items())[:_BASE_MODEL_REPLIES])
            rows = [r for r in batch.rows if r in made and r not in ended and len(made[r]) < most]
            batch.keep([row for row in rows if not loops(reply(row).text)])
            total, spent = (
                most + longest - min(map(len, ids)),
                1 - (deadline - time.monotonic()) / _SECONDS,
            )
            report_progress(max(steps, int(min(spent, 1) * total)), total)
    return SourceReplies(
        questions=questions[: len(made)],
        replies=list(map(reply, made)),
        max_tokens=min((len(made[row]) for row in batch.rows), default=most),
        longest_prompt=longest,
    )
