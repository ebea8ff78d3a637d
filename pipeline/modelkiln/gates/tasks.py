"""`tasks` checks that the served artifact has kept the abilities of its source."""

import math
from collections.abc import Sequence

from modelkiln.cases.model import Answer
from modelkiln.common.findings import CannotRunError, Findings
from modelkiln.common.wording import shown
from modelkiln.gates.benchmarks import ask_benchmarks
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.cases import ask_case
from modelkiln.gates.probes.client import ProbeError
from modelkiln.tasks.model import AnsweredItem, Item, Pair, SourceTasks, outcomes
from modelkiln.tasks.recovery import Recovery

LIMITS = ("min_recovery", "seed", "benchmarks", "benchmark_items")
# The recovery that a label of at least so many bits should reach. A small model's best 4-bit files
# do lose answers, so there a loss must be large as well as clear. docs/tasks.md has the figures.
_USUAL_RECOVERY = ((8, 0.95), (5, 0.8), (0, 0.65))
_IN_WORDS = {
    "tools": "calling tools",
    "json": "extracting JSON",
    "format": "following a format",
    "recall": "finding a fact in the context",
    "languages": "other languages",
}
_STAND_INS = {
    "conversion": ", as a conversion of 8 bits or more answered",
    "scores": ", by its scores",
}


def check(ctx: GateContext, findings: Findings) -> None:
    if not ctx.reference or not (source := ctx.reference.tasks):
        raise CannotRunError("it holds no answers of its source", "export it again")
    benchmarks = ask_benchmarks(ctx)
    pairs, findings.device = [*ask_items(ctx, source), *benchmarks.pairs], ctx.subject.device
    source = source.model_copy(update={"left_out": source.left_out + benchmarks.left_out})
    judge(source, pairs, ctx.subject.bits, ctx.options.min_recovery, ctx.subject.remedy, findings)
    if benchmarks.metrics:
        findings.figures["metrics"] = benchmarks.metrics
        if not pairs and not source.left_out:
            del findings.figures["recovery"]
            findings.summary = "no task passes or fails an item, so the scores are only measured"


def ask_items(ctx: GateContext, source: SourceTasks) -> list[Pair]:
    """Asks the artifact the items that the source answered.

    They go one at a time to a new server without speculative decoding. So they can reuse their
    common prefixes, and their rounding is still the same in every run.
    """
    if not source.answered:
        return []
    name, spec = ctx.subject.request_names[0], ctx.subject.served_spec()
    answered = _within_context(source.answered, spec.serving.context)
    server, pairs = ctx.start_server("speculate=off", "prompt_cache=shared"), []

    def ask(items: list[Item]) -> list[Answer]:
        return [ask_case(server, name, spec.task, item) for item in items]

    for each in answered:
        item, needs_call = each.item, bool(each.item.expect.tool_call)
        try:
            (ours,) = outcomes([item], ask)
        except ProbeError as error:
            raise ProbeError(f"{error}{server.exit_details()}") from error
        pairs.append(Pair(item.ability, item.last_request, ours, each.source, needs_call))
        ctx.advance(len(pairs), len(answered))
    return pairs


def _within_context(answered: list[AnsweredItem], context: int) -> list[AnsweredItem]:
    """Leaves out the abilities that a server with this context cannot be asked for."""
    too_long = {each.item.ability for each in answered if each.tokens > context}
    if kept := [each for each in answered if each.item.ability not in too_long]:
        return kept
    raise CannotRunError(
        f"a context of {context} tokens is too short for its items",
        f"serve it with {max(each.tokens for each in answered)} or more (serve.context)",
    )


def _recovery(pairs: Sequence[Pair]) -> Recovery:
    return Recovery.of((pair.ours.passed, pair.source.passed) for pair in pairs)


def judge(
    source: SourceTasks,
    pairs: list[Pair],
    bits: float,
    limit: float | None,
    advice: str,
    findings: Findings,
) -> None:
    """Fails a significant loss that leaves too low a recovery, in one ability or in the total.

    With the user's own `limit`, a total under it fails even if the loss is not significant.
    """
    findings.figures = {"seed": source.seed, "left_out": source.left_out}
    if not pairs:
        if limit:
            raise CannotRunError(
                "its source has none of the abilities that gates.min_recovery is a limit on",
                "remove that limit",
            )
        findings.figures |= {"items": 0, "recovery": None}
        findings.summary = "the source has none of the abilities, so none can be lost"
        return
    names = dict.fromkeys(pair.task for pair in pairs)
    by_task = {name: _recovery([p for p in pairs if p.task == name]) for name in names}
    total = _recovery(pairs)
    _record(source, pairs, total, by_task, findings)
    if limit is not None:
        findings.figures["min_recovery"] = limit
    least = next(r for fewest, r in _USUAL_RECOVERY if bits >= fewest) if limit is None else limit
    # The items that need a call are also tested alone. A model that can no longer call gains on the
    # items that need none, which would hide its loss.
    tested = [*by_task.items(), ("tools", _recovery([pair for pair in pairs if pair.needs_call]))]
    lost = {n: each for n, each in tested if each.is_clear_loss and each.ratio < least}
    if not lost and not (total.ratio < least and (limit is not None or total.is_clear_loss)):
        return
    said = [f"{_IN_WORDS.get(name, name)}: {_counts(each)}" for name, each in lost.items()]
    under = "" if limit is None or total.ratio >= limit else f", under gates.min_recovery {limit:g}"
    # Rounded down, so that the limit accepts what was measured.
    accepting = math.floor(min(each.ratio for each in (total, *lost.values())) * 20) / 20
    findings.fail(
        f"{''.join(f'it has lost ability in {words}; ' for words in said)}in all, "
        f"{findings.summary}{under}. {advice} To accept it as it is, set gates.min_recovery: "
        f"{accepting:g}.{_example([p for p in pairs if p.task in (lost or names)])}"
    )


def _counts(counted: Recovery) -> str:
    return (
        f"it passes {counted.passed} of {counted.items} items, and the source "
        f"{counted.source_passed}"
    )


def _record(
    source: SourceTasks,
    pairs: list[Pair],
    total: Recovery,
    by_task: dict[str, Recovery],
    findings: Findings,
) -> None:
    low, high = total.interval
    findings.figures |= total.figures() | {
        "compared_with": source.written_by,
        "by_task": {name: each.figures() for name, each in by_task.items()},
        "flipped": [
            {
                "task": pair.task,
                "prompt": pair.prompt,
                "reply": pair.ours.reply,
                "source_reply": pair.source.reply,
                "lost": pair.is_lost,
            }
            for pair in pairs
            if pair.ours.passed != pair.source.passed
        ],
    }
    findings.summary = (
        f"{_counts(total)}{_STAND_INS.get(source.written_by, '')}: a recovery of "
        f"{total.ratio:.0%} (95% interval {low:.0%} to {high:.0%})"
    )
    if source.left_out:
        findings.summary += (
            f"; not tested, since the source fails too: {', '.join(source.left_out)}"
        )
    asked = dict.fromkeys(each.item.ability for each in source.answered)
    if too_long := [name for name in asked if name not in by_task]:
        findings.figures["beyond_context"] = too_long
        findings.summary += f"; longer than the served context: {', '.join(too_long)}"


def _example(pairs: list[Pair]) -> str:
    for pair in (pair for pair in pairs if pair.is_lost):
        ours, theirs = shown(pair.ours.reply), shown(pair.source.reply)
        return f" Asked {shown(pair.prompt)}, it says {ours}; the source says {theirs}."
    return ""
