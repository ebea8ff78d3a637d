"""`quality` checks that the artifact, on the real runtime, predicts what its source does."""

import numpy as np

from modelkiln.common.findings import CannotRunError, Findings
from modelkiln.common.wording import truncated_list
from modelkiln.gates.context import GateContext
from modelkiln.gates.depth import depth_figures, judge_depth, past_rope_switch
from modelkiln.gates.encoder_quality import check_encoder, judge_encoder
from modelkiln.quantize.kl import measure_kl, scoring_spec, settings_of
from modelkiln.source.reference import SAMPLE_VALUES

LIMITS = ("max_kl", "min_top1", "max_perplexity_ratio", "min_cosine", "min_rank_agreement")
_OWN_MATCH, _OTHER_MATCH = 0.6, 0.95


def check(ctx: GateContext, findings: Findings) -> None:
    if not ctx.source or not (scores := ctx.source.scores):
        _judge_recorded(ctx, findings)
        return
    subject, reference, info = ctx.subject, ctx.source.reference, ctx.source.reference.info
    samples = subject.inspector.samples(subject.path, info.language_part())
    if misplaced := misplaced_tensors(reference.samples, samples):
        findings.fail(f"weights are in the wrong place: {truncated_list(misplaced)}")
    if info.task_config.is_encoder:
        check_encoder(ctx, info, scores, findings)
        return
    findings.device = device = subject.runtime.logits_device(subject.device)
    spec = scoring_spec(subject.format, subject.path, device, subject.scoring_options)
    what, timeout = "the runtime, scoring the text,", ctx.options.timeout * 4
    measure = ctx.run.job(measure_kl, what, advance=ctx.advance, fresh=True, timeout=timeout)
    known = ctx.measured.get(device, {})
    figures = dict(known if settings_of(spec).items() <= known.items() else measure(spec, scores))
    deep = figures.pop("deep")
    findings.figures = figures | depth_figures(ctx, deep)
    _judge(ctx, findings)


def _judge_recorded(ctx: GateContext, findings: Findings) -> None:
    """Judges the recorded figures again, since a proven artifact lacks the source's outputs."""
    earlier = ctx.subject.results.get("quality")
    # `validate` judges them again only if it is given a new limit.
    wanted = ctx.subject.on_trial or not set(LIMITS).isdisjoint(ctx.given_keys)
    if not wanted or not earlier or not earlier.figures:
        raise CannotRunError("no source was given", "export it again")
    findings.figures, findings.device = dict(earlier.figures), earlier.device
    (_judge if "kl" in earlier.figures else judge_encoder)(ctx, findings)


def _judge(ctx: GateContext, findings: Findings) -> None:
    options, figures = ctx.options, findings.figures
    figures["max_kl"] = limit = ctx.max_kl
    kl, top1, ratio = figures["kl"], figures["top1"], figures["perplexity_ratio"]
    measured = f"top-1 agreement {top1:.1%}, perplexity x{ratio:.3f}"
    findings.summary = f"KL {kl:.4f} (limit {limit:g}), {measured}, on {findings.device}"
    if figures.get("kv_cache") == "q8":
        findings.summary += " with the 8-bit KV cache"
    if findings.device != ctx.subject.device:
        findings.summary += f", since {ctx.subject.device} pipelines give no logits"
    if kl > limit:
        cause = (
            past_rope_switch(ctx, figures) or "the weights are wrong, or this model needs more bits"
        )
        findings.fail(
            f"KL from the source is {kl:.4f}, over the limit of {limit:g} ({measured}): {cause}; "
            "gates.max_kl sets the limit"
        )
    if top1 < (options.min_top1 or 0):
        findings.fail(f"top-1 agreement is {top1:.1%}, under gates.min_top1 {options.min_top1}")
    if options.max_perplexity_ratio and ratio > options.max_perplexity_ratio:
        findings.fail(f"perplexity is x{ratio:.3f}, over gates.max_perplexity_ratio")
    judge_depth(ctx, findings)


def misplaced_tensors(
    source: dict[str, list[float]], artifact: dict[str, list[float]]
) -> list[str]:
    """Lists the matrices whose first values match another source matrix, and not their own.

    Two swapped layers of a deep model can cost less KL than 4 bits do, so KL alone misses them.
    """
    source_names = [name for name, values in source.items() if len(values) == SAMPLE_VALUES]
    names = [name for name in source_names if len(artifact.get(name, ())) == SAMPLE_VALUES]
    if not names:
        return []
    rows = np.array([source[n] for n in source_names] + [artifact[n] for n in names])
    rows -= rows.mean(axis=1, keepdims=True)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    matches = rows[len(source_names) :] @ rows[: len(source_names)].T
    return [
        f"{name} holds the source's {source_names[row.argmax()]}"
        for name, row in zip(names, matches, strict=True)
        if row[source_names.index(name)] < _OWN_MATCH and row.max() > _OTHER_MATCH
    ]
