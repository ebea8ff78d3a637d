"""Jobs that get the source's greedy replies to the built-in questions, and find a turn's end."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from modelkiln.source import prompts
from modelkiln.source.decoding import Completion, Decoder, open_decoder
from modelkiln.source.describe_tokenizer import load_tokenizer, render
from modelkiln.source.model import SourceModel
from modelkiln.source.reference import Generated, GreedyReply, ModelInfo
from modelkiln.source.replies import Question, RenderedPrompt, SourceReplies, WholeReply, loops
from modelkiln.source.spec import SourceSpec, StandIn

_MAX_TOKENS, _TURN_TOKENS = 112, 24
# A model that has ended no reply after this many tokens is taken for a base model, for which this
# many replies are enough.
_BASE_MODEL_TOKENS, _BASE_MODEL_REPLIES = 48, 12
# The summed probability of the stop tokens above which the source is sure to end its turn.
_SURE = 0.5
# A token's regret is how far its logprob lies below that of the source's best token. Above this,
# the source would not have written it.
_CLEAR_REGRET = 2.0
# The limit on a looping reply's summed regret. Any model continues a loop once it has begun, so
# only the small steps into it show a fault.
_LOOP_REGRET = 1.0


def _prompt(tokenizer: Any, info: ModelInfo, question: str, plain: str) -> RenderedPrompt:
    is_chat = bool(info.tokenizer.template)
    text = render(tokenizer, [{"role": "user", "content": question}]) if is_chat else plain
    return RenderedPrompt(text, tokenizer.encode(text, add_special_tokens=not is_chat))


def _prompts(tokenizer: Any, info: ModelInfo, questions: list[Question]) -> list[RenderedPrompt]:
    return [_prompt(tokenizer, info, q.text, q.as_plain_prompt) for q in questions]


def _turn_prompt(tokenizer: Any, info: ModelInfo) -> list[int]:
    return _prompt(tokenizer, info, prompts.SHORT_QUESTION, prompts.PLAIN_PROMPT).ids


def _reply(tokenizer: Any, prompt: RenderedPrompt, ids: list[int], ended: bool) -> WholeReply:
    return WholeReply.to(prompt, tokenizer.decode(ids, skip_special_tokens=True), ended)


def greedy_turn(decoder: Decoder, tokenizer: Any, info: ModelInfo) -> GreedyReply:
    """Decodes a reply to one short question. `end_where_sure` then finds whether it ends."""
    prompt = _turn_prompt(tokenizer, info)
    decoder.complete([made := Completion(prompt, _TURN_TOKENS)], advance=lambda *_: None)
    chat = [{"role": "user", "content": prompts.SHORT_QUESTION}]
    return GreedyReply(
        messages=chat if info.tokenizer.template else None,
        prompt_ids=prompt,
        reply_ids=made.ids,
        reply=tokenizer.decode(made.ids, skip_special_tokens=True),
        ends=False,
    )


def end_where_sure(model: SourceModel, tokenizer: Any, turn: GreedyReply, info: ModelInfo) -> None:
    """Cuts the turn at the first position, if any, where the source is sure of a stop token."""
    ids = turn.prompt_ids + turn.reply_ids
    chances = model.logprobs(ids, list(range(len(turn.prompt_ids) - 1, len(ids)))).exp()
    sure = (chances[:, info.tokenizer.stop_ids].sum(1) > _SURE).tolist()
    if True in sure:
        turn.ends, turn.reply_ids = True, turn.reply_ids[: sure.index(True)]
        turn.reply = tokenizer.decode(turn.reply_ids, skip_special_tokens=True)


def answer(spec: SourceSpec, stand_in: StandIn | None, questions: list[Question]) -> Generated:
    """Decodes the replies as one batch.

    With a stand-in, it also decodes the short turn, which `examine` skips for a large source.
    """
    tokenizer, info = load_tokenizer(spec.folder, spec.trust_remote_code), spec.info
    asked = _prompts(tokenizer, info, questions)
    longest = max(map(len, [_turn_prompt(tokenizer, info), *(prompt.ids for prompt in asked)]))
    decoder = open_decoder(spec, stand_in, longest + _MAX_TOKENS, len(asked))
    most = min(_MAX_TOKENS, decoder.context - longest)
    made, is_base_model = [Completion(prompt.ids, most) for prompt in asked], False

    def reply(row: int) -> WholeReply:
        return _reply(tokenizer, asked[row], made[row].ids, made[row].stop is not None)

    def is_enough(row: int) -> bool:
        nonlocal is_base_model
        if row >= _BASE_MODEL_REPLIES and len(made[row].ids) == _BASE_MODEL_TOKENS:
            has_ended = any(each.stop is not None for each in made)
            is_base_model |= not has_ended and not reply(0).is_still_reasoning
        return (is_base_model and row >= _BASE_MODEL_REPLIES) or loops(reply(row).text)

    decoder.complete(made, is_enough)
    kept = range(_BASE_MODEL_REPLIES if is_base_model else len(made))
    replies = SourceReplies(
        questions=[questions[row] for row in kept],
        replies=list(map(reply, kept)),
        max_tokens=most,
        longest_prompt=longest,
    )
    return Generated(
        turn=greedy_turn(decoder, tokenizer, info) if stand_in else None,
        replies=replies if questions else None,
        reply_ids=[made[row].ids for row in kept],
    )


def _cut_where_source_differs(
    model: SourceModel,
    tokenizer: Any,
    info: ModelInfo,
    prompt: RenderedPrompt,
    ids: list[int],
    reply: WholeReply,
) -> WholeReply:
    """Returns the reply up to where the source departs from it, and the source's token there."""
    whole, stops = prompt.ids + ids, info.tokenizer.stop_ids
    logprobs = model.logprobs(whole, list(range(len(prompt.ids) - 1, len(whole)))).cpu()
    best, chosen = logprobs.max(-1), [logprobs[row, token] for row, token in enumerate(ids)]
    chosen += [logprobs[-1, stops].max()] if reply.ended else []
    # The summed limit is for chat models only, since a base model usually loops by itself.
    most = _LOOP_REGRET if info.tokenizer.template and loops(reply.text) else math.inf
    summed = 0.0
    for row, logprob in enumerate(chosen):
        summed += (regret := float(best.values[row] - logprob))
        if (token := int(best.indices[row])) in stops:
            return _reply(tokenizer, prompt, ids[:row], ended=True)
        if regret > _CLEAR_REGRET or summed > most:
            return _reply(tokenizer, prompt, [*ids[:row], token], ended=True)
    return reply


@torch.no_grad()  # type: ignore[untyped-decorator]
def confirm(spec: SourceSpec, written: Generated, is_artifact: bool) -> Generated:
    """Scores what a stand-in wrote with the source, in one pass.

    Where the artifact itself wrote the replies, each ends where the source departs from it. So
    a fault counts as the source's only if the source goes along with it.
    """
    tokenizer, info = load_tokenizer(spec.folder, spec.trust_remote_code), spec.info
    model, turn, replies = SourceModel.open(spec), written.turn, written.replies
    assert turn
    calls: list[Callable[[], Any]] = [partial(end_where_sure, model, tokenizer, turn, info)]
    if replies and is_artifact:
        asked = _prompts(tokenizer, info, replies.questions)
        each = zip(asked, written.reply_ids, replies.replies, strict=True)
        calls += [partial(_cut_where_source_differs, model, tokenizer, info, *one) for one in each]
    _, *checked = model.run(calls)
    if replies and is_artifact:
        replies.replies = checked
    return written
