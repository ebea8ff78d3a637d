"""`layout`: every file that the runtime needs is there, whole, and where the runtime looks."""

from modelkiln.common.findings import Findings, UnusableError
from modelkiln.gates.context import Subject
from modelkiln_serve.common.errors import GateError, InputError


def check(subject: Subject, findings: Findings) -> None:
    try:
        subject.backend.check_layout(subject.path, findings)
    except (GateError, InputError) as error:
        findings.fail(str(error))
    unusable = bool(findings.problems)
    findings.summary = "the runtime's files are present and whole"
    if subject.artifact and subject.sealed:
        findings.problems += subject.artifact.changes()
        findings.summary += ", and match the manifest's digests"
    if unusable:
        raise UnusableError
