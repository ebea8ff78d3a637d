"""Makes a target's model files, and the source's outputs that the gates compare them with."""

from collections.abc import Callable
from typing import NamedTuple

from modelkiln.cases.model import CaseSet
from modelkiln.flow.benchmarks import benchmarks_of, planned_context, refuse_unjudged
from modelkiln.flow.plan import Plan
from modelkiln.flow.stand_in import gate_author
from modelkiln.flow.weights import Weights
from modelkiln.formats.base import Converted
from modelkiln.gates.context import SourceOutputs
from modelkiln.recipe.model import Target
from modelkiln.source.describe import tokenize_own_texts
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.replies import built_in_questions
from modelkiln.source.spec import StandIn
from modelkiln.source.stages import (
    compute_answers,
    compute_benchmarks,
    compute_reference,
    compute_replies,
    compute_tasks,
    scores_for,
)
from modelkiln.stages.run import Run
from modelkiln.tasks.items import USUAL_DEPTH, Selection


class BuildOutputs(NamedTuple):
    """A target's quantized files, and the source's outputs for its gates."""

    weights: Weights
    source: SourceOutputs
    cases: CaseSet | None
    source_fingerprint: str


def build(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    run: Run,
    convert: Callable[[Target], Converted],
    weights: Callable[[], Weights],
) -> BuildOutputs:
    """Runs the source for the gates, and quantizes the conversion."""

    def artifact() -> tuple[StandIn, object]:
        device = plan.runtime_device(target, plan.artifact_bytes(target)) or "CPU"
        return StandIn(target.format, weights().model_path, device), weights().digests

    gates, info, cases = target.gates, source.info, plan.cases.get(target.variant_name)
    reference, scores, own = compute_reference(source, run), None, []
    if "quality" not in gates.skip:
        scores = scores_for(source, gates.text, target.serve.context, run)
    questions = [] if "behaviour" in gates.skip else built_in_questions()
    with gate_author(plan, source, target, run, convert).kept_open() as author:
        # A large source has not yet written the reply that `smoke` needs, so its stand-in does.
        if info.is_decoder and (questions or not reference.turn):
            written = compute_replies(source, run, questions, author, artifact)
            reference.turn, reference.replies = reference.turn or written.turn, written.replies
        if info.is_decoder and "tasks" not in gates.skip:
            depth = min(USUAL_DEPTH, target.serve.context or info.shape.max_context)
            reference.tasks = compute_tasks(source, run, author, Selection(gates.seed, depth))
        if benchmarks := benchmarks_of(target):
            context = planned_context(target, info)
            scored = compute_benchmarks(source, run, author, benchmarks, context)
            refuse_unjudged([each.task for each in scored.scores if not each.passes])
            reference.benchmarks = scored.without_texts()
        if cases:
            answers = compute_answers(source, run, author, cases.cases)
            cases = CaseSet(cases=cases.cases, source_answers=answers)
    if "tokenizer" not in gates.skip:
        own = tokenize_own_texts(source, gates.text, cases.cases if cases else (), run)
    changes = source.normalised.changes
    outputs = SourceOutputs(reference, scores, source.notices, changes, own_texts=own)
    return BuildOutputs(weights(), outputs, cases, source.fingerprint)
