"""Runs the gates on a newly packaged artifact."""

from dataclasses import replace

from modelkiln.common.findings import Findings
from modelkiln.flow.build import Built
from modelkiln.flow.package import leave_out
from modelkiln.gates import ovms
from modelkiln.gates.context import GateContext
from modelkiln.gates.runner import Verdict, run_gates
from modelkiln.gates.table import DEVICE_GATES, GATES
from modelkiln.recipe.model import Target
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers.ovms import OpenVinoModelServer
from modelkiln.stages.run import Run


def prove(
    artifact: Artifact,
    target: Target,
    built: Built,
    conversion: Findings | None,
    run: Run,
    deferred: bool,
    is_rung: bool,
) -> tuple[Artifact, list[Verdict]]:
    """The artifact with its gate results, and all that the gates said."""
    device = artifact.manifest.device
    model = target.format, artifact.model_path, device, target.gates, target.serve, artifact
    root = artifact.folder.parents[artifact.manifest.location.count("/")]
    ctx = GateContext(
        run,
        *model,
        sealed=False,
        root=root,
        source=built.source,
        cases=built.cases,
        build_notices=built.weights.record.notices,
        conversion=conversion,
        measured=built.weights.measured,
    )
    if reason := ovms.reason_to_leave_out(ctx):
        artifact = leave_out(artifact, root, OpenVinoModelServer.name, reason)
        ctx = replace(ctx, artifact=artifact)
    later = DEVICE_GATES if deferred else ()
    # A rung that fails is only left out, so one reason is enough.
    verdicts = run_gates(ctx, GATES, later, reuse=True, gives_up=is_rung)
    return artifact.updated(gates=[verdict.result for verdict in verdicts]), verdicts
