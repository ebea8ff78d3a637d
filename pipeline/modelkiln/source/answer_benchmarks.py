"""A job: answers the requests of lm-evaluation-harness's benchmarks with the source."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from modelkiln.source.decoding import Completion, open_decoder
from modelkiln.source.describe_tokenizer import load_tokenizer
from modelkiln.source.model import SourceModel
from modelkiln.source.spec import SourceSpec, StandIn
from modelkiln.stages.children import begin_step
from modelkiln.tasks.benchmarks import Framing, Request, Responses
from modelkiln.tasks.responding import Prompt, Span, respond
from modelkiln_serve.common.errors import InputError

_PARALLEL = 8
# A pass through the layers holds the activations of all its tokens.
_TOKENS_A_PASS = 16384


def _passes(spans: list[Span]) -> Iterator[list[list[Span]]]:
    """Groups the spans that differ only in their last token, since one call scores them all."""
    alike: dict[object, list[Span]] = {}
    for span in spans:
        alike.setdefault((span.start, *span.ids[:-1]), []).append(span)
    groups: list[list[Span]] = []
    tokens = 0
    for group in alike.values():
        if groups and tokens + len(group[0].ids) > _TOKENS_A_PASS:
            yield groups
            groups, tokens = [], 0
        groups.append(group)
        tokens += len(group[0].ids)
    yield groups


def _scored(model: SourceModel, group: list[Span]) -> dict[object, tuple[float, bool]]:
    ids, start = group[0]
    logprobs = model.logprobs(ids[:-1], list(range(start - 1, len(ids) - 1)))
    best, scores = logprobs.argmax(-1).tolist(), dict[object, tuple[float, bool]]()
    for span in group:
        chosen = logprobs.gather(1, model.tensor(span.ids[start:])[:, None])
        scores[start, *span.ids] = float(chosen.sum()), best == span.ids[start:]
    return scores


class _Source:
    """Scores with the source itself. Text comes from its stand-in, if it has one."""

    def __init__(self, spec: SourceSpec, stand_in: StandIn | None) -> None:
        self._spec, self._stand_in = spec, stand_in
        self.tokenizer: Any = load_tokenizer(spec.folder, spec.trust_remote_code)

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=add_special))

    def score(self, spans: list[Span]) -> list[tuple[float, bool]]:
        model, passes = SourceModel.open(self._spec), list(_passes(spans))
        scores: dict[object, tuple[float, bool]] = {}
        for number, groups in enumerate(passes, 1):
            begin_step(f"Scoring the source on the benchmarks, part {number} of {len(passes)}")
            for found in model.run([partial(_scored, model, group) for group in groups]):
                scores |= found
        return [scores[span.start, *span.ids] for span in spans]

    def generate(self, prompts: list[Prompt]) -> list[str]:
        begin_step(f"Asking the {'conversion' if self._stand_in else 'source'} the benchmarks")
        context = max(len(prompt.ids) + prompt.max_tokens for prompt in prompts)
        # In a batch, the source itself would read each prompt one token a step.
        parallel = _PARALLEL if self._stand_in else 1
        made = [Completion(prompt.ids, prompt.max_tokens) for prompt in prompts]

        def text(row: int) -> str:
            # Decoded alone, a SentencePiece reply would lose the space that it starts with.
            before = prompts[row].ids[-4:]
            whole = self.tokenizer.decode(before + made[row].ids, skip_special_tokens=True)
            return str(whole[len(self.tokenizer.decode(before, skip_special_tokens=True)) :])

        def has_stopped(row: int) -> bool:
            return any(map(text(row).__contains__, prompts[row].until))

        open_decoder(self._spec, self._stand_in, context, parallel).complete(made, has_stopped)
        if refusal := next((each.refusal for each in made if each.refusal), None):
            raise InputError(f"the source cannot answer a benchmark: {refusal}")
        return list(map(text, range(len(made))))


@torch.no_grad()  # type: ignore[untyped-decorator]
def answer(
    spec: SourceSpec, stand_in: StandIn | None, requests: list[Request], context: int
) -> Responses:
    source = _Source(spec, stand_in)
    start_token = source.tokenizer.bos_token or source.tokenizer.eos_token or "\n"
    return respond(requests, source, Framing(context=context, start_token=start_token))
