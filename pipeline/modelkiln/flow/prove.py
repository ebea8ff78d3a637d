"""Runs the gates on a newly packaged artifact."""

from dataclasses import replace

from modelkiln.common.findings import Findings
from modelkiln.flow.build import BuildOutputs
from modelkiln.flow.package import leave_out
from modelkiln.gates import ovms
from modelkiln.gates.context import GateContext
from modelkiln.gates.runner import Verdict, run_gates
from modelkiln.gates.subject import Subject
from modelkiln.gates.table import DEVICE_GATES, GATES
from modelkiln.recipe.model import Target
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers.ovms import OpenVinoModelServer
from modelkiln.stages.run import Run


def prove(
    artifact: Artifact,
    target: Target,
    built: BuildOutputs,
    conversion: Findings | None,
    run: Run,
    deferred: bool,
    is_rung: bool,
) -> tuple[Artifact, list[Verdict]]:
    """Runs the gates, and returns the artifact with their results, and their verdicts.

    An encoder that OpenVINO Model Server would serve wrongly is first taken out of that server's
    config, so that it does not fail the export.
    """
    root = artifact.folder.parents[artifact.manifest.location.count("/")]
    trial = artifact.manifest.device, target.serve, root
    ctx = GateContext(
        run,
        Subject.of_artifact(artifact, *trial, on_trial=True),
        target.gates,
        source=built.source,
        cases=built.cases,
        build_notices=built.weights.record.notices,
        conversion=conversion,
        measured=built.weights.measured,
    )
    if reason := ovms.reason_to_leave_out(ctx):
        artifact = leave_out(artifact, root, OpenVinoModelServer.name, reason)
        ctx = replace(ctx, subject=Subject.of_artifact(artifact, *trial, on_trial=True))
    later = DEVICE_GATES if deferred else ()
    # A ladder's rung that fails is only left out, so its first failure is enough.
    verdicts = run_gates(ctx, GATES, later, reuse=True, stop_on_failure=is_rung)
    return artifact.updated(gates=[verdict.result for verdict in verdicts]), verdicts
