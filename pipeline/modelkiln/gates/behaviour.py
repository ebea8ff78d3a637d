"""`behaviour` checks that the server's whole replies go wrong no more often than the source's."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from modelkiln.common.findings import CannotRunError, Findings
from modelkiln.common.wording import shown
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.client import ProbeError, ProbeReply
from modelkiln.recipe.keys import GateOptions
from modelkiln.repository.figures import REPLY_FAULTS
from modelkiln.source.replies import (
    FEWEST_TOKENS,
    Question,
    RenderedPrompt,
    SourceReplies,
    WholeReply,
    loops,
)
from modelkiln.tasks.recovery import mcnemar_p_value
from modelkiln_serve.chat.images import IMAGE_MARK
from modelkiln_serve.chat.prompt import Conversation, build_prompt
from modelkiln_serve.engines import load_tokenizer
from modelkiln_serve.model.settings import Format, Task
from modelkiln_serve.model.task import TASKS

# The language of a shorter text cannot be identified.
_FEWEST_LETTERS = 20
_FIRST_WORDS_CHARACTERS, _CHARACTERS_A_TOKEN = 32, 4
# These two come from `python -m benchmarks.false_alarms`; docs/gates-serving.md has its results.
_SIGNIFICANCE, _LEAST_EXCESS = 0.025, 7
_STAND_INS = {
    "conversion": ", as a conversion of 8 bits or more gave them",
    "artifact": ", counting the faults that it goes along with",
}


def _changes_language(question: Question, reply: WholeReply) -> bool:
    """Tells whether a reply is in another language. One that loops counts only as a loop."""
    import py3langid

    if loops(reply.text) or sum(map(str.isalpha, reply.answer)) < _FEWEST_LETTERS:
        return False
    return bool(py3langid.classify(reply.answer)[0] != question.language)


class Exchange(NamedTuple):
    """A question, with the artifact's reply and the source's."""

    question: Question
    reply: WholeReply
    original: WholeReply


class Tally(NamedTuple):
    """Counts the questions on which the artifact's reply has a fault, the source's, or both."""

    only_ours: int
    only_theirs: int
    both: int

    @property
    def is_clear_excess(self) -> bool:
        """Tells whether the artifact has the fault more often than chance would explain.

        It applies McNemar's exact test, one-sided, and also needs an excess of _LEAST_EXCESS
        replies.
        """
        is_large = self.only_ours - self.only_theirs >= _LEAST_EXCESS
        return is_large and mcnemar_p_value(self.only_ours, self.only_theirs) < _SIGNIFICANCE

    def in_words(self, kind: str, total: int) -> str:
        ours, theirs = self.only_ours + self.both, self.only_theirs + self.both
        return f"{ours} of {total} replies {REPLY_FAULTS[kind]}, and {theirs} of the source's"


_HAS_FAULT: dict[str, Callable[[Question, WholeReply], bool]] = {
    "loop": lambda _, reply: loops(reply.text),
    "unended": lambda _, reply: not (reply.ended or reply.is_still_reasoning),
    "empty": lambda _, reply: reply.ended and not reply.answer.strip(),
    "language": _changes_language,
}
LIMITS = tuple(f"max_{kind}_rate" for kind in REPLY_FAULTS)


def tally(kind: str, exchanges: Sequence[Exchange]) -> Tally:
    has = _HAS_FAULT[kind]
    flags = [(has(question, ours), has(question, theirs)) for question, ours, theirs in exchanges]
    return Tally(*map(flags.count, [(True, False), (False, True), (True, True)]))


def applies(ctx: GateContext) -> bool:
    return not (ctx.subject.task and TASKS[ctx.subject.task].is_encoder)


def check(ctx: GateContext, findings: Findings) -> None:
    if not ctx.reference or not (source := ctx.reference.replies):
        raise CannotRunError("it holds no replies of its source", "export it again")
    serving = ctx.subject.served_spec().serving
    room = min(source.max_tokens, serving.context - source.longest_prompt)
    if room < FEWEST_TOKENS:
        raise CannotRunError(
            f"a context of {serving.context} tokens is too short for whole replies",
            f"serve it with {source.longest_prompt + FEWEST_TOKENS} or more (serve.context)",
        )
    replies, findings.device = ask_all(ctx, source.questions, room), ctx.subject.device
    advice = "Set serve.kv_cache: f16. Failing that: " if serving.kv_cache == "q8" else ""
    judge(source, replies, room, ctx.options, advice + ctx.subject.remedy, findings)


def judge(
    source: SourceReplies,
    replies: Sequence[WholeReply],
    room: int,
    options: GateOptions,
    advice: str,
    findings: Findings,
) -> None:
    """Compares each fault's rate with the recipe's limit, or without one with the source's rate."""
    exchanges = list(
        map(Exchange._make, zip(source.questions, replies, source.replies, strict=True))
    )
    total, figures = len(exchanges), findings.figures
    figures |= {"replies": total, "max_tokens": room, "compared_with": source.written_by}
    # `compare` uses these to show where two artifacts' replies differ.
    figures["answers"] = {question.text: reply.text.lstrip() for question, reply, _ in exchanges}
    comparable = {
        "unended": _comparable_ends(exchanges, source, room, options),
        # Otherwise an artifact would be blamed for its language because it loops less often.
        "language": [each for each in exchanges if not loops(each.original.text)],
    }
    said, broken = [], {}
    for kind, key in zip(REPLY_FAULTS, LIMITS, strict=True):
        counted, limit = tally(kind, exchanges), getattr(options, key)
        figures[f"{kind}_rate"] = rate = round((counted.only_ours + counted.both) / total, 4)
        figures[f"source_{kind}_rate"] = round((counted.only_theirs + counted.both) / total, 4)
        words = counted.in_words(kind, total)
        if limit is None:
            said += [words] * (kind == "loop")
            if tally(kind, comparable.get(kind, exchanges)).is_clear_excess:
                broken[kind] = words
            continue
        figures[key] = limit
        said.append(f"{words} (gates.{key} accepts {limit:g})")
        if rate > limit:
            broken[kind] = f"{words}: over gates.{key} {limit:g}"
    findings.summary = "; ".join(said) + _STAND_INS.get(source.written_by, "")
    if broken:
        # Rounded up, so that each limit accepts what was measured.
        limits = (
            f"gates.max_{k}_rate: {math.ceil(figures[f'{k}_rate'] * 20) / 20:g}" for k in broken
        )
        findings.fail(
            f"{'; '.join(broken.values())}. {advice} To accept it as it is, set "
            f"{' and '.join(limits)}. {_example(next(iter(broken)), exchanges)}"
        )


def _comparable_ends(
    exchanges: list[Exchange], source: SourceReplies, room: int, options: GateOptions
) -> list[Exchange]:
    """Keeps the exchanges in which a reply that does not end counts against the artifact."""
    if room < source.max_tokens:  # A reply is then cut that would have ended.
        return []
    if options.max_loop_rate is not None:  # A loop never ends either, and has its own limit.
        exchanges = [each for each in exchanges if not loops(each.reply.text)]
    if source.written_by == "artifact":
        # The source's reply is also cut where it would choose another word. A healthy file gets
        # that now and then in a long reply, so it counts only within the first few words.
        exchanges = [
            each
            for each in exchanges
            if each.reply.text.lstrip().startswith(each.original.text.lstrip())
            or len(each.original.text) < _FIRST_WORDS_CHARACTERS
        ]
    return exchanges


def render_prompts(
    format: Format, path: Path, questions: list[Question], task: Task
) -> list[RenderedPrompt]:
    """Renders each question's prompt as the server's chat route would. It runs as a job."""
    tokenizer, prompts = load_tokenizer(format, path), []
    for question in questions:
        text = question.as_plain_prompt
        if task != "completion":
            turn = {"role": "user", "content": question.text}
            chat = Conversation([turn], image_mark=IMAGE_MARK if task == "vision" else None)
            (text,) = build_prompt(chat, tokenizer.chat_format).texts
        start = tokenizer.start_ids(text) if task == "vision" else []
        ids = tokenizer.encode(text, add_special=task == "completion")
        prompts.append(RenderedPrompt(text, start + ids))
    return prompts


def ask_all(
    ctx: GateContext, questions: list[Question], room: int, *settings: str
) -> list[WholeReply]:
    """Asks the questions greedily, in batches, since a step reads all weights for any number.

    They go in one request to a new server without speculative decoding, so that the batches, and
    with them the rounding, are the same in every run.
    """
    job = ctx.run.job(render_prompts, "the tokenizer", fresh=True, timeout=ctx.options.timeout)
    subject = ctx.subject
    prompts = job(subject.format, subject.path, questions, subject.served_spec().task)
    name, ids = subject.request_names[0], [prompt.ids for prompt in prompts]
    with closing(ctx.server):
        server = ctx.start_server("speculate=off", *settings)
        try:
            # The source was asked without its penalty too, which would hide a loop from both.
            replies = server.complete_together(
                name, ids, ctx.advance, max_tokens=room, repetition_penalty=1
            )
        except ProbeError as error:
            raise ProbeError(f"{error}{server.exit_details()}") from error
    return list(map(_until_it_loops, prompts, replies))


def _until_it_loops(prompt: RenderedPrompt, reply: ProbeReply) -> WholeReply:
    """Cuts a reply where it is first seen to loop, as the source's replies are."""
    starts = (reply.text[:end] for end in range(0, len(reply.text), _CHARACTERS_A_TOKEN))
    if looping := next(filter(loops, starts), None):
        return WholeReply.to(prompt, looping, ended=False)
    return WholeReply.to(prompt, reply.text, reply.finish_reason == "stop")


def _example(kind: str, exchanges: list[Exchange]) -> str:
    """Quotes a reply with this fault, if possible one where the source's does not have it."""
    has = _HAS_FAULT[kind]
    question, reply, original = max(
        exchanges,
        key=lambda each: (has(each.question, each.reply), not has(each.question, each.original)),
    )
    ours, theirs = shown(reply.text), shown(original.text)
    return f"Asked {question.text!r}, it says {ours}; the source says {theirs}."
