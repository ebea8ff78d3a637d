"""Runs the `tasks` gate at length on a finished model, with new answers from its source."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from modelkiln.common.devices import check_device
from modelkiln.flow.conversion import Conversions
from modelkiln.flow.method import eight_bit_target
from modelkiln.flow.plan import Plan
from modelkiln.flow.stand_in import gate_author
from modelkiln.formats import BACKENDS
from modelkiln.gates.benchmarks import require_logprobs
from modelkiln.gates.context import GateContext, SourceOutputs
from modelkiln.gates.find_models import report_on
from modelkiln.gates.runner import run_gates
from modelkiln.gates.tasks import LIMITS
from modelkiln.recipe.accuracy import FULL_BITS
from modelkiln.recipe.keys import GateOptions
from modelkiln.recipe.model import Target
from modelkiln.reports.report import ArtifactReport
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.reference import Reference
from modelkiln.source.spec import find_compute
from modelkiln.source.stages import Author, compute_benchmarks, compute_reference, compute_tasks
from modelkiln.tasks.benchmarks import Benchmarks, collect_requests
from modelkiln.tasks.items import USUAL_DEPTH, Selection
from modelkiln.tasks.model import SourceTasks
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import SourceRecord
from modelkiln_serve.model.spec import ModelSpec

_ITEMS_AN_ABILITY = 50


class EvalRequest(NamedTuple):
    """The tasks that `eval` was asked to run, with the number of items and the seed."""

    abilities: Sequence[str]
    benchmarks: Benchmarks | None
    limit: int | None
    seed: int


def check_model(ctx: GateContext, asked: EvalRequest) -> None:
    """Refuses a model that cannot be asked this here, before its source is fetched."""
    format, device = ctx.subject.format, ctx.subject.device
    check_device(format, device)
    if asked.benchmarks:
        spec, requests = ctx.subject.served_spec(), collect_requests(asked.benchmarks, ctx.run)
        require_logprobs(requests, format, device, spec.task, spec.serving.state)
        requests.require_context(spec.serving.context)


def evaluate(ctx: GateContext, source: Checkpoint, asked: EvalRequest) -> ArtifactReport:
    """Asks the source and then the model the same tasks, and reports the `tasks` gate's result."""
    spec = ctx.subject.served_spec()
    _require_same_kind(spec, source, asked)
    # The recipe's own limit was set for the gate's few items, so only one given now counts.
    options = GateOptions(
        timeout=ctx.options.timeout,
        min_recovery=ctx.options.min_recovery if "min_recovery" in ctx.given_keys else None,
        benchmarks=list(asked.benchmarks.names) if asked.benchmarks else [],
    )
    reference = _ask_source(ctx, source, asked, spec.serving.context)
    ctx = replace(ctx, options=options, given_keys=LIMITS, source=SourceOutputs(reference))
    (verdict,) = run_gates(ctx, ["tasks"])
    if ctx.subject.manifest and not _was_made_from(ctx.subject.manifest.source, source):
        verdict.result.warnings.append(
            f"{source.origin.label} is not the very checkpoint that it was exported from: the "
            "weights, the chat template or another file differs"
        )
    return report_on(ctx.subject, [verdict.result])


def _was_made_from(record: SourceRecord, source: Checkpoint) -> bool:
    is_same_commit = not source.adapter and record.identity == source.origin.commit
    return is_same_commit or record.fingerprint in (None, source.fingerprint)


def _require_same_kind(spec: ModelSpec, source: Checkpoint, asked: EvalRequest) -> None:
    label = source.origin.label
    if not source.info.is_decoder:
        raise InputError(f"{label} generates no text, so it is not the source of {spec.names[0]}")
    if asked.abilities and (spec.task == "completion") != (source.info.task == "completion"):
        has, lacks = (label, spec.names[0])[:: 1 if spec.task == "completion" else -1]
        raise InputError(
            f"{has} has a chat template and {lacks} has none, so the built-in tasks cannot ask "
            "them the same; check --source, or give lm-evaluation-harness's tasks with --tasks"
        )


def _author(ctx: GateContext, source: Checkpoint) -> Author:
    """Chooses what answers for the source, as an export of this model's bits would."""
    subject, recorded = ctx.subject, ctx.subject.recipe.target.model_extra or {}
    keys = {"format": subject.format, "pre_tokenizer": recorded.get("pre_tokenizer")}
    target = BACKENDS[subject.format].resolve_defaults(Target.model_validate(keys), source.info)
    plan = Plan("source", source, source.info, [target], {}, None, find_compute(ctx.run))
    if subject.bits >= FULL_BITS or subject.facts().weight_bytes >= plan.eight_bit_bytes(target):
        target = eight_bit_target(target, source.info)
    return gate_author(plan, source, target, ctx.run, Conversions(plan, source, ctx.run).of)


def _ask_source(
    ctx: GateContext, source: Checkpoint, asked: EvalRequest, context: int
) -> Reference:
    run, context = ctx.run, min(context, source.info.shape.max_context)
    reference, count = compute_reference(source, run), asked.limit or _ITEMS_AN_ABILITY
    selection = Selection(asked.seed, min(USUAL_DEPTH, context), count, asked.abilities)
    with _author(ctx, source).kept_open() as author:
        if asked.benchmarks:
            scored = compute_benchmarks(source, run, author, asked.benchmarks, context)
            reference.benchmarks = scored
            reference.tasks = SourceTasks.of(asked.seed, [], [], scored.written_by)
        if asked.abilities:
            reference.tasks = compute_tasks(source, run, author, selection)
    return reference
