"""From a source to a target's model files, and to what the gates will compare them with."""

from collections.abc import Callable
from typing import NamedTuple

from modelkiln.cases.model import CaseSet
from modelkiln.flow.benchmarks import benchmarks_of, planned_context, refuse_unjudged
from modelkiln.flow.plan import Plan
from modelkiln.flow.stand_in import StandInError, artifact_author, source_author
from modelkiln.flow.weights import Weights
from modelkiln.gates.context import SourceOutputs
from modelkiln.recipe.model import Target
from modelkiln.source.describe import tokenize_own_texts
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.reference import Reference
from modelkiln.source.replies import built_in_questions
from modelkiln.source.stages import (
    Author,
    compute_answers,
    compute_benchmarks,
    compute_reference,
    compute_replies,
    compute_tasks,
    scores_for,
)
from modelkiln.stages.run import Run
from modelkiln.tasks.items import USUAL_DEPTH, Selection


class Built(NamedTuple):
    weights: Weights
    source: SourceOutputs
    cases: CaseSet | None
    source_fingerprint: str


def build(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    run: Run,
    weights: Callable[[], Weights],
) -> Built:
    """Runs the source for the gates, and quantizes the conversion."""
    author = source_author(plan, source, target, run, lambda: weights().model_path)
    scores = None
    if "quality" not in target.gates.skip:
        scores = scores_for(source, target.gates.text, target.serve.context, run)
    cases = plan.cases.get(target.variant_name)
    try:
        reference, cases = _ask_source(source, target, run, author, cases)
    except StandInError as error:
        run.progress.note(f"The source will score the artifact's own replies, since {error}")
        author = artifact_author(plan, target, weights().model_path, weights().digests)
        reference, _ = _ask_source(source, target, run, author, None)
    changes = source.normalised.changes
    own = []
    if "tokenizer" not in target.gates.skip:
        own = tokenize_own_texts(source, target.gates.text, cases.cases if cases else (), run)
    outputs = SourceOutputs(reference, scores, source.notices, changes, own_texts=own)
    return Built(weights(), outputs, cases, source.fingerprint)


def _ask_source(
    source: Checkpoint, target: Target, run: Run, author: Author, cases: CaseSet | None
) -> tuple[Reference, CaseSet | None]:
    """Adds the source's replies and answers to its reference, and to the user's cases."""
    reference, skip = compute_reference(source, run), target.gates.skip
    questions = [] if "behaviour" in skip else built_in_questions()
    with author.kept_open() as author:
        # A large source cannot take its turn for `smoke` itself.
        if source.info.is_decoder and (questions or not reference.turn):
            written = compute_replies(source, run, questions, author)
            reference.turn, reference.replies = reference.turn or written.turn, written.replies
        if source.info.is_decoder and "tasks" not in skip:
            depth = min(USUAL_DEPTH, target.serve.context or source.info.shape.max_context)
            selection = Selection(target.gates.seed, depth)
            reference.tasks = compute_tasks(source, run, author, selection)
        if benchmarks := benchmarks_of(target):
            context = planned_context(target, source.info)
            scored = compute_benchmarks(source, run, author, benchmarks, context)
            refuse_unjudged([each.task for each in scored.scores if not each.passes])
            reference.benchmarks = scored.without_texts()
        if cases and "cases" not in skip:
            answers = compute_answers(source, run, author, cases.cases)
            cases = CaseSet(cases=cases.cases, source_answers=answers)
    return reference, cases
