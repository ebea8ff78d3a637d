"""`quality`: through the real runtime, the artifact predicts what its source does."""

import numpy as np

from modelkiln.common.findings import Findings, NotApplicableError
from modelkiln.common.wording import truncated_list
from modelkiln.gates.context import GateContext
from modelkiln.gates.encoder_quality import check_encoder
from modelkiln.quantize.kl import measure_kl
from modelkiln.source.reference import SAMPLE_VALUES

# The most KL for a label of at least so many bits. docs/gates.md has the measurements.
_KL_LIMITS = ((16, 0.02), (8, 0.05), (6, 0.1), (5, 0.2), (4, 0.5), (3, 1.0), (0, 2.0))
_OWN_MATCH, _OTHER_MATCH = 0.6, 0.95


def default_max_kl(bits: float) -> float:
    return next(limit for least, limit in _KL_LIMITS if bits >= least)


def check(ctx: GateContext, findings: Findings) -> None:
    if not ctx.source or not (scores := ctx.source.scores):
        raise NotApplicableError("no source was given")
    backend, options, info = ctx.backend, ctx.options, ctx.source.reference.info
    samples = backend.samples(ctx.path, info.language_part())
    if misplaced := misplaced_tensors(ctx.source.reference.samples, samples):
        findings.fail(f"weights are in the wrong place: {truncated_list(misplaced)}")
    # A mix is held to the limit of 4 bits, or of fewer if that is all it has.
    mixed = min(4, ctx.manifest.bits_per_weight) if ctx.manifest else 4
    bits = min((backend.quants.get(quant, mixed) for quant in ctx.quants), default=4)
    if info.task_config.is_encoder:
        check_encoder(ctx, info, scores, bits, findings)
        return
    findings.device = device = backend.logits_device(ctx.device)
    what, logits = "the runtime, scoring the text,", backend.runtime_jobs.window_logits
    measure = ctx.run.job(measure_kl, what, fresh=True, timeout=options.timeout * 4)
    findings.figures = figures = measure(logits, ctx.path, device, scores)
    figures["max_kl"] = limit = options.max_kl or default_max_kl(bits)
    kl, top1, ratio = figures["kl"], figures["top1"], figures["perplexity_ratio"]
    measured = f"top-1 agreement {top1:.1%}, perplexity x{ratio:.3f}"
    findings.summary = f"KL {kl:.4f} (limit {limit:g}), {measured}, on {device}"
    if device != ctx.device:
        findings.summary += f", since {ctx.device} pipelines give no logits"
    if kl > limit:
        findings.fail(
            f"KL from the source is {kl:.4f}, over the limit of {limit:g} ({measured}): the "
            "weights are wrong, or this model needs more bits; gates.max_kl sets the limit"
        )
    if top1 < (options.min_top1 or 0):
        findings.fail(f"top-1 agreement is {top1:.1%}, under gates.min_top1 {options.min_top1}")
    if options.max_perplexity_ratio and ratio > options.max_perplexity_ratio:
        findings.fail(f"perplexity is x{ratio:.3f}, over gates.max_perplexity_ratio")


def misplaced_tensors(
    source: dict[str, list[float]], artifact: dict[str, list[float]]
) -> list[str]:
    """Matrices that start like another of the source's, and unlike their namesake.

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
