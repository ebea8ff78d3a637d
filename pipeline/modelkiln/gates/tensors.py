"""`tensors` checks that source, artifact and runtime agree on each tensor, and the label is true.

The source's tensors are counted and paired with the artifact's in `formats/reconcile.py`.
"""

import math
from collections import Counter
from typing import Any

from modelkiln.common.findings import Findings
from modelkiln.common.wording import grouped
from modelkiln.gates.context import GateContext
from modelkiln.recipe.keys import AUTO
from modelkiln_serve.engines import require_library
from modelkiln_serve.model.manifest import TensorEntry


def precision_figures(tensors: list[TensorEntry], weight_bytes: int) -> dict[str, Any]:
    """Returns each type's share of the weights, and the mean bits per weight."""
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[tensor.dtype] += math.prod(tensor.shape)
    total = weights.total() or 1
    return {
        "types": {kind: round(count / total, 4) for kind, count in weights.most_common()},
        "bits_per_weight": round(8 * weight_bytes / total, 2),
    }


def check(ctx: GateContext, findings: Findings) -> None:
    subject, inspector, path = ctx.subject, ctx.subject.inspector, ctx.subject.path
    tensors = inspector.inventory(path)
    inspector.check_structure(path, findings)
    if ctx.reference:
        inspector.check_against_source(path, ctx.reference, findings)
    _check_runtime(ctx, findings)
    facts = subject.facts()
    findings.figures = precision_figures(tensors, facts.stored_bytes)
    target, bits = subject.recipe.target, findings.figures["bits_per_weight"]
    for quant in subject.quants:
        if quant != AUTO:
            inspector.check_precision(quant, target.ratio, tensors, bits, findings)
        elif target.max_size and (size := facts.weight_bytes) > target.max_size:
            findings.fail(
                f"its weight files take {size} bytes, over its max_size of {target.max_size}"
            )
    findings.warnings += ctx.build_notices
    against = "the source and the runtime" if ctx.reference else "the runtime (no source given)"
    findings.summary = f"{len(tensors)} tensors reconcile with {against}; {bits} bits per weight"


def _check_runtime(ctx: GateContext, findings: Findings) -> None:
    require_library(ctx.subject.format)
    inspect, what = ctx.subject.runtime.inspect, "the runtime, loading the model,"
    view = ctx.run.job(inspect, what, fresh=True, timeout=ctx.options.timeout)(ctx.subject.path)
    if view.unconsumed:
        count = len(view.unconsumed)
        findings.fail(f"the runtime leaves {count} tensors unconsumed: {grouped(view.unconsumed)}")
    if view.error:
        findings.fail(f"the runtime refuses the model: {view.error}")
    if view.non_finite:
        findings.fail(f"infinity or NaN in {grouped(view.non_finite)}")
