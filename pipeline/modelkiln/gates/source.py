"""`source`: the checkpoint is whole, finite, and agrees with its config and tokenizer.

A broken source stops the export before anything is converted, so its faults are raised as
soon as they can be seen: by source/headers.py before the download, and source/weights.py after.
"""

from modelkiln.common.findings import Findings, NotApplicableError
from modelkiln.gates.context import Subject


def check(subject: Subject, findings: Findings) -> None:
    """Reports on a source that has come through; only one that does yields a reference."""
    if not subject.reference:
        raise NotApplicableError("no source was given")
    blueprint = subject.reference.blueprint
    findings.warnings += subject.source_notices
    if token := blueprint.tokenizer.unlisted_end_of_turn:
        findings.warn(
            f"the chat template ends a turn with {token}, which the source does not list as a "
            "stop token; the artifact must stop on it, and an export adds it"
        )
    if blueprint.task == "embeddings" and not blueprint.purpose.pooling:
        findings.warn("the source has no modules.json to say how it pools, so the mean is taken")
    count = len(blueprint.untied(blueprint.saved_tensors))
    findings.summary = f"{count} tensors are finite and agree with the config and tokenizer"
