"""From a source to a target's model files, and to what the gates will compare them with."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from modelkiln.cases.model import CaseSet
from modelkiln.flow.effort import Chosen, Work, as_asked, first_target, improve, plan_work
from modelkiln.flow.plan import Plan
from modelkiln.flow.weights import make_weights
from modelkiln.gates.context import SourceOutputs
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.reference import Reference
from modelkiln.source.stages import compute_answers, compute_reference, compute_replies, scores_for
from modelkiln.stages.run import Run
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import KilnError


class Built(NamedTuple):
    chosen: Chosen
    source: SourceOutputs
    cases: CaseSet | None
    source_fingerprint: str


def build(plan: Plan, source: Checkpoint, target: Target, run: Run, deferred: bool) -> Built:
    work, skipped = plan_work(plan, target), target.gates.skip
    measures = target.effort == "auto" and work.method != "stock"
    # A broken source must not wait for minutes of calibration to end.
    at_once = plan.overlaps_stages and target.effort != "best"
    # Threads that share a core spend their time waiting for one another.
    threads = max(1, usable_cores() // 2) if at_once else None

    def examine() -> Reference:
        reference = compute_reference(source, run, threads)
        if "behaviour" in skipped or source.info.task_config.is_encoder:
            return reference
        return reference.model_copy(update={"replies": compute_replies(source, run)})

    def score() -> Path | None:
        if "quality" in skipped and not measures:
            return None
        try:
            return scores_for(source, target.gates.text, target.serve.context, run, threads)
        except KilnError:
            if "quality" not in skipped:
                raise
            return None

    convert = partial(make_weights, plan, source, first_target(target), run)
    reference, made = run.run_in_parallel(
        examine, lambda: run.run_in_parallel(score, convert, at_once), at_once
    )
    scores, weights = made
    if measures and scores:
        chosen = improve(plan, source, target, work, weights, scores, run)
    else:
        work = Work("stock", reason="the source could not be scored") if measures else work
        chosen = as_asked(plan, target, work, weights)
    kept = None if "quality" in skipped else scores
    answer_cases, cases = partial(compute_answers, source, run), plan.cases.get(target.variant_name)
    if cases and deferred:  # The device's machine will not have the source.
        cases = CaseSet(cases=cases.cases, source_answers=answer_cases(cases.cases))
    outputs = SourceOutputs(
        reference, kept, source.notices, answer_cases, source.normalised.changes
    )
    return Built(chosen, outputs, cases, source.fingerprint)
