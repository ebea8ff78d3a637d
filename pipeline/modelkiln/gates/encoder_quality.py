"""Runs `quality` for an embedding model, by cosine, or for a reranker, by rank agreement."""

from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.gates import agreement
from modelkiln.gates.context import GateContext
from modelkiln.gates.subject import Subject
from modelkiln.source.reference import ModelInfo
from modelkiln_serve.catalog import resolve
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.split import Split

# The least cosine and rank agreement, with 8 bits or more, and with fewer.
_WIDE_LIMITS, _NARROW_LIMITS = (0.99, 0.98), (0.85, 0.9)
_LENGTH_TOLERANCE = 0.2


def encoder_spec(subject: Subject, info: ModelInfo, device: str) -> ModelSpec:
    """Returns the model's served spec, with a context that fits every passage of the source's."""
    # An artifact's split is the one in its manifest, whatever `auto` would choose here.
    unset = dict.fromkeys(Split._fields if subject.artifact else ())
    entry = subject.entry or ConfigEntry(subject.names, subject.format, subject.path)
    spec = resolve(entry, subject.serve.model_copy(update=unset), device)
    longest = {"context": info.shape.max_context}
    return spec.model_copy(update={"serving": spec.serving.model_copy(update=longest)})


def check_encoder(ctx: GateContext, info: ModelInfo, scores: Path, findings: Findings) -> None:
    source, spec = info.task_config, encoder_spec(ctx.subject, info, ctx.subject.device)
    if spec.task != source.task:
        findings.fail(f"the source is for {source.task}, and this serves {spec.task}: no head?")
        return
    findings.device = ctx.subject.device
    what, timeout = "the runtime, encoding the text,", ctx.options.timeout

    measure = ctx.run.job(agreement.measure, what, fresh=True, timeout=timeout)
    findings.figures = measure(spec, scores)
    differs = spec.serving.pooling and source.pooling and spec.serving.pooling != source.pooling
    cause = f"it pools by {spec.serving.pooling}, and the source by {source.pooling}"
    judge_encoder(ctx, findings, cause if differs else None)


def judge_encoder(ctx: GateContext, findings: Findings, cause: str | None = None) -> None:
    figures = findings.figures
    cosine, in_order = _WIDE_LIMITS if ctx.subject.bits >= 8 else _NARROW_LIMITS
    if "rank_agreement" in figures:
        key, limit = "min_rank_agreement", ctx.options.min_rank_agreement or in_order
        worst, measured = figures["rank_agreement"], f"rank agreement {figures['rank_agreement']}"
    else:
        key, limit = "min_cosine", ctx.options.min_cosine or cosine
        worst = min(figures["cosine"], figures["cosine_in_batch"])
        measured = (
            f"least cosine {figures['cosine']} alone, {figures['cosine_in_batch']} in a batch"
        )
        if abs(figures["length_ratio"] - 1) > _LENGTH_TOLERANCE:
            findings.fail(
                f"its vectors are {figures['length_ratio']} times as long as the source's"
            )
    figures[key] = limit
    findings.summary = f"{measured} (limit {limit:g}), on {ctx.subject.device}"
    if worst < limit:
        findings.fail(
            f"{measured} is under the limit of {limit:g} (gates.{key}): "
            f"{cause or 'the weights are wrong, or this model needs more bits'}"
        )
