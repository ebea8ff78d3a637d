"""`source` checks that the checkpoint is whole, finite, and agrees with its config and tokenizer.

A broken source stops the export before anything is converted, so its faults are raised as
soon as they can be seen: by source/headers.py before the download, and source/weights.py after.
"""

from modelkiln.common.findings import Findings, NotApplicableError
from modelkiln.gates.context import GateContext
from modelkiln.source.tensor_names import is_audio_tensor


def check(ctx: GateContext, findings: Findings) -> None:
    """Reports the warnings and the summary. A source with a fault never gets this far."""
    if not ctx.source:
        raise NotApplicableError("no source was given")
    info = ctx.source.reference.info
    findings.warnings += ctx.source.notices
    if token := info.tokenizer.unlisted_end_of_turn:
        findings.warn(
            f"the chat template ends a turn with {token}, which the source does not list as a "
            "stop token; the artifact must stop on it, and an export adds it"
        )
    if info.task == "embeddings" and not info.task_config.pooling:
        findings.warn("the source has no modules.json to say how it pools, so the mean is taken")
    if info.task == "vision" and any(map(is_audio_tensor, info.saved_tensors)):
        findings.warn("the source also hears, and the server takes only text and images")
    count = len(info.untied(info.saved_tensors))
    findings.summary = f"{count} tensors are finite and agree with the config and tokenizer"
    if changes := list(ctx.source.changes):
        findings.figures["changes"] = changes
        findings.summary = "; ".join([findings.summary, *changes])
