"""From a source to a target's model files, and to what the gates will compare them with."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from modelkiln.cases.model import CaseSet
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
    compute_reference,
    compute_replies,
    scores_for,
)
from modelkiln.stages.run import Run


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
    deferred: bool,
) -> Built:
    """Runs the source for the gates, and quantizes the conversion."""
    author = source_author(plan, source, target, run, lambda: weights().model_path)
    scores = None
    if "quality" not in target.gates.skip:
        scores = scores_for(source, target.gates.text, target.serve.context, run)
    reference, made = _reference(plan, source, target, run, author, weights), weights()
    answer_cases = partial(compute_answers, source, run, author)
    cases = plan.cases.get(target.variant_name)
    if cases and deferred:  # The device's machine will not have the source.
        cases = CaseSet(cases=cases.cases, source_answers=answer_cases(cases.cases))
    changes = source.normalised.changes
    own = []
    if "tokenizer" not in target.gates.skip:
        own = tokenize_own_texts(source, target.gates.text, cases.cases if cases else (), run)
    outputs = SourceOutputs(reference, scores, source.notices, answer_cases, changes, own_texts=own)
    return Built(made, outputs, cases, source.fingerprint)


def _reference(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    run: Run,
    author: Author,
    weights: Callable[[], Weights],
) -> Reference:
    """Adds the source's replies to its reference, and its turn if it could not take that itself."""
    reference = compute_reference(source, run)
    questions = [] if "behaviour" in target.gates.skip else built_in_questions()
    if not source.info.is_decoder or (reference.turn and not questions):
        return reference
    try:
        written = compute_replies(source, run, questions, author)
    except StandInError as error:
        run.progress.note(f"The source will score the artifact's own replies, since {error}")
        author = artifact_author(plan, target, weights().model_path, weights().digests)
        written = compute_replies(source, run, questions, author)
    turn = reference.turn or written.turn
    return reference.model_copy(update={"turn": turn, "replies": written.replies})
