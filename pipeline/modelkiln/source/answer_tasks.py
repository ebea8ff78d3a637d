"""Jobs that find which of the built-in tasks' items the source passes."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch

from modelkiln.source.answer_cases import CaseAsker
from modelkiln.source.decoding import Decoder, open_decoder
from modelkiln.source.model import SourceModel
from modelkiln.source.spec import SourceSpec, StandIn
from modelkiln.stages.children import report_progress
from modelkiln.tasks.model import AnsweredItem, Item, Outcome, outcomes
from modelkiln.tasks.tool_items import call_message
from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.prefix_reuse import shared_length

_PARALLEL, _TOKENS_TO_END_REASONING = 8, 16
# A source that fails all of an ability's first items is not asked the others.
_TRIAL_ITEMS = 4


def _tokens(asker: CaseAsker, item: Item) -> int:
    """Returns the tokens of context that an item needs, or 0 if the template refuses it."""
    try:
        return len(asker.ids(asker.text(item))) + item.max_tokens
    except RefusedError:
        return 0


def _outcomes(asker: CaseAsker, decoder: Decoder, items: list[Item]) -> Iterator[Outcome]:
    # A batch reads its prompts' common start once, so only items with one setting make a batch.
    for _, alike in groupby(items, lambda item: item.setting):
        yield from outcomes(list(alike), partial(asker.ask, decoder))


@torch.no_grad()  # type: ignore[untyped-decorator]
def decode(spec: SourceSpec, stand_in: StandIn | None, items: list[Item]) -> list[AnsweredItem]:
    """Has the source, or its stand-in, answer the items as the artifact will."""
    asker, answered = CaseAsker(spec), list[AnsweredItem]()
    tokens = {item.id: _tokens(asker, item) for item in items}
    context = max(tokens.values()) + _TOKENS_TO_END_REASONING
    decoder = open_decoder(spec, stand_in, context, _PARALLEL)
    groups = [list(group) for _, group in groupby(items, lambda item: item.ability)]
    for done, group in enumerate(groups, 1):
        found = list(_outcomes(asker, decoder, group[:_TRIAL_ITEMS]))
        if any(outcome.passed for outcome in found):
            found += _outcomes(asker, decoder, group[_TRIAL_ITEMS:])
        answered += (
            AnsweredItem(item=item, source=outcome, tokens=tokens[item.id])
            for item, outcome in zip(group, found, strict=False)
        )
        report_progress(done, len(groups))
    return answered


def _solved(asker: CaseAsker, item: Item) -> tuple[list[int], int]:
    """Returns the ids of an item's prompt and solution, and where the solution starts."""
    if call := item.expect.tool_call:
        chat = [*item.chat, call_message(call.name, call.arguments)]
        prompt, history = asker.text(item), asker.text(item.model_copy(update={"messages": chat}))
        shared = shared_length(list(map(ord, prompt)), list(map(ord, history)))
        solution = history[shared:]
    elif item.is_one_line:
        prompt, solution = asker.text(item), f" {item.solution}"
    else:
        prompt, solution = asker.text(item.without_reasoning()), item.solution
    ids, stops = asker.ids(prompt + solution), asker.info.tokenizer.stop_ids
    start = shared_length(ids, asker.ids(prompt))
    end = next((at for at in range(start, len(ids)) if ids[at] in stops), len(ids))
    return ids[:end], start


def _scored(model: SourceModel, asker: CaseAsker, item: Item) -> AnsweredItem:
    ids, start = _solved(asker, item)
    best: Any = model.logprobs(ids, list(range(start - 1, len(ids) - 1))).argmax(-1).tolist()
    agreed = shared_length(best, ids[start:])
    reply = asker.tokenizer.decode(best[: agreed + 1])
    outcome = Outcome(passed=agreed == len(best) > 0, reply=reply)
    return AnsweredItem(item=item, source=outcome, tokens=start + item.max_tokens)


@torch.no_grad()  # type: ignore[untyped-decorator]
def score(spec: SourceSpec, items: list[Item]) -> list[AnsweredItem]:
    """Finds, in one pass, the items whose solution the source would write token for token.

    It is for a source that nothing here can decode. A right reply in other words is not seen, so
    only a pass is sure.
    """
    asker, model = CaseAsker(spec), SourceModel.open(spec)
    taken = [item for item in items if 0 < _tokens(asker, item) <= spec.info.shape.max_context]
    return model.run([partial(_scored, model, asker, item) for item in taken])
