"""Runs lm-evaluation-harness's tasks for the `tasks` gate."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from modelkiln.common.findings import CannotRunError, NotApplicableError
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.benchmarks import ask_requests
from modelkiln.gates.probes.client import ProbeError
from modelkiln.tasks.benchmarks import (
    Benchmarks,
    Requests,
    SourceBenchmarks,
    TaskScores,
    collect_requests,
    score_responses,
)
from modelkiln.tasks.items import ABILITIES
from modelkiln.tasks.model import Outcome, Pair
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.engines.support import why_sequential
from modelkiln_serve.model.settings import Format, StateKind, Task


class BenchmarkComparison(NamedTuple):
    """The artifact's results on the benchmarks, paired with the source's."""

    pairs: list[Pair]
    left_out: list[str]
    """The benchmarks of which the source passes no item."""
    metrics: dict[str, Any]


def require_logprobs(
    requests: Requests, format: Format, device: str, task: Task, state: StateKind | None
) -> None:
    """Refuses benchmarks that score prompts, for a model whose engine cannot."""
    reason = why_sequential(format, device, task, state)
    if format == "openvino" and task == "vision":
        reason = "OpenVINO GenAI gives none for a vision model"
    if reason and requests.needs_logprobs:
        raise InputError(
            f"the benchmarks need a prompt's logprobs, and {reason}; choose tasks that generate "
            "text (generate_until), or a GGUF"
        )


def ask_benchmarks(ctx: GateContext) -> BenchmarkComparison:
    """Asks the artifact the benchmarks that its source answered, and has the harness score it."""
    if not ctx.options.benchmarks:
        if ctx.reference and ctx.reference.benchmarks:
            _refuse_without_benchmarks(ctx)
        return BenchmarkComparison([], [], {})
    benchmarks, source = answered_benchmarks(ctx)
    asked = collect_requests(benchmarks, ctx.run)
    name, spec = ctx.subject.request_names[0], ctx.subject.served_spec()
    if source.tokens > spec.serving.context:
        raise CannotRunError(
            f"a context of {spec.serving.context} tokens is too short for its benchmarks",
            "export it again with serve.context set",
        )
    server = ctx.start_server("speculate=off", "prompt_cache=shared")
    try:
        responses = ask_requests(server, name, asked.requests, source.framing, ctx.advance)
    except ProbeError as error:
        raise ProbeError(f"{error}{server.exit_details()}") from error
    return compare(score_responses(benchmarks, responses, ctx.run), source.scores)


def answered_benchmarks(ctx: GateContext) -> tuple[Benchmarks, SourceBenchmarks]:
    """Returns the benchmarks that are given, and refuses any but those that the source answered."""
    if source := ctx.reference and ctx.reference.benchmarks:
        benchmarks = Benchmarks(ctx.options.benchmarks, source.limit, source.seed)
        if collect_requests(benchmarks, ctx.run).digest == source.requests_digest:
            return benchmarks, source
    raise InputError(
        f"the source of {ctx.subject.names[0]} has not answered these gates.benchmarks; give "
        "those of its export in their order, export it again, or run modelkiln eval --tasks"
    )


def _refuse_without_benchmarks(ctx: GateContext) -> NoReturn:
    """Raises, and asks the user to name the recipe's benchmarks.

    A manifest never names them, since they can run code. If the gate passed earlier it is skipped,
    because a result without the benchmarks would replace that pass.
    """
    giving = "give them with --set gates.benchmarks=[...]"
    if ctx.subject.has_passed("tasks") and "min_recovery" not in ctx.given_keys:
        raise NotApplicableError(f"it passed with the recipe's benchmarks; to run it, {giving}")
    raise CannotRunError("the recipe has benchmarks", giving)


def compare(ours: Sequence[TaskScores], source: Sequence[TaskScores]) -> BenchmarkComparison:
    """Pairs both models' items, and leaves out benchmarks of which the source passes none."""
    pairs = list(_pairs(ours, source))
    able = {pair.task for pair in pairs if pair.source.passed}
    left_out = list(dict.fromkeys(pair.task for pair in pairs if pair.task not in able))
    return BenchmarkComparison(
        [pair for pair in pairs if pair.task in able], left_out, _metrics(ours, source)
    )


def _pairs(ours: Sequence[TaskScores], source: Sequence[TaskScores]) -> Iterator[Pair]:
    """Pairs the items by each task's first metric that passes or fails an item.

    They are quoted only if the source's scores hold their texts, which an export's never do.
    """
    for own, theirs in zip(ours, source, strict=True):
        if not (metric := next((name for name in theirs.passes if name in own.passes), None)):
            continue
        name = f"lm_eval {own.benchmark}" if own.benchmark in ABILITIES else own.benchmark
        for at, passes in enumerate(zip(own.passes[metric], theirs.passes[metric], strict=True)):
            texts = [f"item {at + 1} of {own.task}", *("right" if p else "wrong" for p in passes)]
            if theirs.prompts:
                texts = [own.prompts[at], own.replies[at], theirs.replies[at]]
            prompt, reply, source_reply = texts
            yield Pair(
                name,
                prompt,
                Outcome(passed=passes[0], reply=reply),
                Outcome(passed=passes[1], reply=source_reply),
            )


def _metrics(ours: Sequence[TaskScores], source: Sequence[TaskScores]) -> dict[str, Any]:
    """Returns each task's metrics as the harness computed them, beside the source's."""
    return {
        own.task: {
            name: {"score": round(score, 4), "source_score": round(theirs.metrics[name], 4)}
            for name, score in own.metrics.items()
            if name in theirs.metrics
        }
        for own, theirs in zip(ours, source, strict=True)
    }
