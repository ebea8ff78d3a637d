"""`ovms` checks that an encoder matches its source when OpenVINO Model Server builds its inputs.

That server builds the inputs by rules of its own, and answers 200 even where they are wrong.
"""

from contextlib import suppress
from typing import Any

from modelkiln.common.findings import Findings, NotApplicableError
from modelkiln.gates import agreement
from modelkiln.gates.context import GateContext
from modelkiln.gates.encoder_quality import encoder_spec
from modelkiln.repository.consumers import is_listed
from modelkiln.stages.cache import installed
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.model.task import TASKS

# Both servers run the same weights. So an error of up to _TIMES times the bundled server's, plus a
# slack, is put down to rounding.
_TIMES, _COSINE_SLACK, _SCORE_SLACK, _LENGTH_SLACK = 2, 0.002, 0.02, 0.05


def applies(ctx: GateContext) -> bool:
    """Tells whether the model is an encoder that has a config for that server."""
    subject = ctx.subject
    if not subject.runtime.ovms_encoder:
        return False
    if subject.manifest:
        return TASKS[subject.manifest.task].is_encoder and is_listed(subject.manifest)
    with suppress(KilnError):  # `layout` names the damage.
        return bool(subject.entry) and subject.facts().task_config.is_encoder
    return False


def check(ctx: GateContext, findings: Findings) -> None:
    measured = _measure(ctx)
    findings.figures, findings.device = measured["theirs"], "CPU"
    if fault := _fault(measured):
        findings.fail(f"OpenVINO Model Server would answer wrongly: {fault}; export it again")
    else:
        findings.summary = f"fed as OpenVINO Model Server feeds it, {_in_words(findings.figures)}"


def reason_to_leave_out(ctx: GateContext) -> str | None:
    """Says why that server would answer wrongly, or returns None.

    An export then leaves the model out of that server's config, since the bundled server can still
    serve it.
    """
    if "ovms" in ctx.options.skip or not applies(ctx):
        return None
    try:
        return _fault(_measure(ctx))
    except (NotApplicableError, KilnError):  # The gates will say why.
        return None


def _measure(ctx: GateContext) -> dict[str, Any]:
    """Measures the encoder with both servers' inputs, on the CPU since all devices get the same."""
    subject, load = ctx.subject, ctx.subject.runtime.ovms_encoder
    if not ctx.source or not (scores := ctx.source.scores) or not load:
        raise NotApplicableError("there are no outputs of the source to compare with")
    spec = encoder_spec(subject, ctx.source.reference.info, "CPU")
    if spec.task != ctx.source.reference.info.task:
        raise NotApplicableError("it is for another task than its source")
    what, timeout = "the runtime, encoding the text,", ctx.options.timeout
    measure = ctx.run.job(agreement.measure_beside, what, fresh=True, timeout=timeout)
    if not subject.on_trial or not (manifest := subject.manifest):
        return measure(load, spec, scores)
    # An export asks twice: once in `reason_to_leave_out`, and once for the gate.
    inputs = manifest.digest, spec.serving.model_dump(), installed(*subject.runtime.packages)
    return dict(ctx.run.cached_json((inputs, scores), lambda: measure(load, spec, scores)))


def _fault(measured: dict[str, Any]) -> str | None:
    """Describes how that server's error exceeds the bundled server's, or returns None."""
    ours, theirs = measured["ours"], measured["theirs"]
    if "refusal" in measured:
        return str(measured["refusal"])
    if "rank_agreement" in ours:
        slack = _SCORE_SLACK * measured["source_range"]
        agrees = theirs["largest_score_error"] <= _TIMES * ours["largest_score_error"] + slack
    else:
        close = 1 - _least_cosine(theirs) <= _TIMES * (1 - _least_cosine(ours)) + _COSINE_SLACK
        agrees = close and abs(theirs["length_ratio"] - ours["length_ratio"]) <= _LENGTH_SLACK
    if agrees:
        return None
    return f"with the inputs that it builds, {_in_words(theirs)}; with ours, {_in_words(ours)}"


def _least_cosine(figures: dict[str, float]) -> float:
    return min(figures["cosine"], figures["cosine_in_batch"])


def _in_words(figures: dict[str, float]) -> str:
    if "rank_agreement" in figures:
        return f"scores are within {figures['largest_score_error']:g} of the source's"
    return (
        f"vectors have a least cosine of {_least_cosine(figures):g} with the source's, at "
        f"{figures['length_ratio']:g} times their length"
    )
