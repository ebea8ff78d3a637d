"""`layout` checks that every file that the runtime needs is whole, and where the runtime looks."""

from modelkiln.common.findings import Findings, UnusableError
from modelkiln.gates.context import GateContext
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.manifest import DAMAGE_REMEDY


def check(ctx: GateContext, findings: Findings) -> None:
    try:
        ctx.subject.inspector.check_layout(ctx.subject.path, findings)
    except (GateError, InputError) as error:
        findings.fail(str(error))
    unusable = bool(findings.problems)
    findings.summary = "the runtime's files are present and whole"
    if (artifact := ctx.subject.artifact) and not ctx.subject.on_trial:
        findings.problems += artifact.changes()
        findings.summary += ", and match the manifest's digests"
        if findings.problems:
            findings.problems.insert(min(len(findings.problems), 4), DAMAGE_REMEDY)
    if unusable:
        raise UnusableError
