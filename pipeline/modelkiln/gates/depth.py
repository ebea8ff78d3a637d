"""Judges `quality` deep in the context, where a lost sliding window or RoPE setting shows."""

from statistics import fmean
from typing import Any

from modelkiln.common.findings import Findings
from modelkiln.gates.context import GateContext
from modelkiln.quantize.kl import PATHS_AGREE
from modelkiln.source.outputs import WINDOW_TOKENS
from modelkiln_serve.model.manifest import Manifest

# Quantizing alone costs about as much at any depth; a wrong setting costs many times more.
_GROWTH, _NOISE = 3, 0.02
_FEWEST_PLACES = 16


def depth_figures(ctx: GateContext, deep: list[tuple[int, float]]) -> dict[str, Any]:
    """Averages the KL over each doubling of the depth, up to any limit of the runtime's context."""
    limit = ctx.subject.manifest and ctx.subject.manifest.context_limit
    shallow = [kl for row, kl in deep if row < WINDOW_TOKENS]
    places = [(row, kl) for row, kl in deep[len(shallow) :] if not limit or row < limit.tokens]
    depth = places[-1][0] + 1 if places else WINDOW_TOKENS
    by_depth, start = {}, WINDOW_TOKENS
    while start < depth:
        values = [kl for row, kl in places if start <= row < 2 * start]
        if len(values) >= _FEWEST_PLACES:
            by_depth[f"{start} to {min(2 * start, depth)}"] = round(fmean(values), 5)
        start *= 2
    return {"depth": depth, "by_depth": by_depth, "shallow_kl": round(fmean(shallow or [0]), 5)}


def rope_switch_cause(switch: int) -> str:
    return (
        f"the source takes LongRoPE's long factors for the whole of a sequence of over {switch} "
        f"tokens and for no other, which the runtime cannot do; set serve.context to {switch}"
    )


def past_rope_switch(ctx: GateContext, figures: dict[str, Any]) -> str | None:
    """Names the cause and the remedy, if the context that was scored passes LongRoPE's switch."""
    switch = ctx.reference.info.shape.rope_switch if ctx.reference else None
    return rope_switch_cause(switch) if switch and figures.get("context", 0) > switch else None


def _proven_elsewhere(ctx: GateContext, device: str | None) -> bool:
    """Tells whether `conversion` ran on another device, and so says nothing of this one."""
    result = ctx.conversion or ctx.subject.results.get("conversion")
    return bool(result and result.device and result.device != device)


def _likely_cause(ctx: GateContext) -> str:
    info = ctx.reference.info if ctx.reference else None
    if info and info.sliding_window:
        return f"apply the source's sliding window of {info.sliding_window} tokens"
    if info and info.shape.caches.state and not info.rope:
        return "keep the recurrent state precisely enough"
    return "apply the source's RoPE scaling"


def judge_depth(ctx: GateContext, findings: Findings) -> None:
    """Reports a KL that grows with the depth, and a batching that differs from the graph.

    A range is suspect if its KL is over _GROWTH * max(kl, shallow_kl) + _NOISE.
    """
    figures, manifest = findings.figures, ctx.subject.manifest
    if "depth" in figures:
        findings.summary += f"; compared to token {figures['depth']}"
        findings.summary += f" of {manifest.serving.context}" if manifest else ""
    if (gap := figures.get("batching_gap", 0)) > PATHS_AGREE:
        findings.fail(
            f"OpenVINO's batching, which writes the replies, is {gap:.2f} in log-probability from "
            "the model's own graph: its paged attention is wrong for this model; use --format gguf"
        )
    # The deep window's text is not `gates.text`, and may cost more at any depth.
    usual = max(figures["kl"], figures.get("shallow_kl", 0))
    switched = past_rope_switch(ctx, figures)
    for span, kl in figures.get("by_depth", {}).items():
        if kl > _GROWTH * usual + _NOISE:
            cause = switched or (
                f"the runtime may not {_likely_cause(ctx)}; set serve.context to "
                f"{span.split()[0]}, or try the other format"
            )
            is_fault = switched or kl > ctx.max_kl or _proven_elsewhere(ctx, findings.device)
            report = findings.fail if is_fault else findings.warn
            report(f"KL grows from {usual:.4f} to {kl:.4f} at tokens {span}: {cause}")
            break
    if switched and not findings.problems:
        findings.warn(f"the figures include an error that no number of bits cures: {switched}")
    if manifest:
        _judge_served_context(ctx, manifest, findings)


def _judge_served_context(ctx: GateContext, manifest: Manifest, findings: Findings) -> None:
    """Fails a context at which the runtime is known to be wrong. A later `smoke` may set one."""
    context = manifest.serving.context
    is_accepted = ctx.options.max_conversion_kl or "conversion" in ctx.options.skip
    served_past = past_rope_switch(ctx, {"context": context})
    if served_past and not past_rope_switch(ctx, findings.figures):
        findings.fail(f"it was measured with a shorter context than {context}, and {served_past}")
    if limit := manifest.context_limit:
        if context > limit.tokens:
            (findings.warn if is_accepted else findings.fail)(
                f"{limit.reason}, so replies depart from the source's beyond that, and the "
                f"context is {context}; leave serve.context unset"
            )
        elif context == limit.tokens:
            findings.summary += f"; the context is held there, since {limit.reason}"
