"""Puts cases to stored artifacts, for `compare`. Nothing is recorded."""

from pathlib import Path

from modelkiln.common.case_result import CaseResult
from modelkiln.common.progress import Progress
from modelkiln.flow.smoke import with_cases
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models
from modelkiln.gates.runner import run_gates
from modelkiln.repository.artifact import Artifact
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import GateError


def ask_cases(artifact: Artifact, cases: Path, progress: Progress) -> list[CaseResult]:
    asked = CheckOptions(settings={"gates.cases": cases, "gates.skip": []})
    with start_run(progress) as run:
        found = find_models(artifact.folder, asked, run)[0]
        if not isinstance(found, GateContext):
            raise GateError(found.gates[0].message)
        (verdict,) = run_gates(with_cases(found), ["cases"])
        if not verdict.cases:
            raise GateError(f"{artifact.folder} did not answer: {verdict.result.message}")
        return list(verdict.cases)
