"""`compare` puts artifacts side by side: any number of them, or a version and the one before it."""

from os import fspath
from pathlib import Path
from string import ascii_uppercase

from modelkiln.commands import StrPath
from modelkiln.common.case_result import CaseResult
from modelkiln.common.progress import SILENT, Progress
from modelkiln.flow.smoke import with_cases
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models
from modelkiln.gates.runner import run_gates
from modelkiln.reports.comparison import compared
from modelkiln.reports.describe import describe_folder
from modelkiln.reports.report import ArtifactReport, Report, short_names
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.store import Repository, find_artifact_folders
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.layout import is_artifact


def compare(
    first: StrPath,
    second: StrPath | None = None,
    *more: StrPath,
    cases: StrPath | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Compares artifacts by what their gates recorded. The first is the baseline.

    It takes artifact folders, or a repository for all its variants, the largest first. After a
    repository, one name gives that variant's last two versions, and several give those variants.
    With `cases`, each is served in turn and asked those. Nothing is changed.
    """
    others = [fspath(place) for place in (second, *more) if place is not None]
    reports, columns = _named(Path(first), others) if others else _all_variants(Path(first))
    for report in reports:
        if cases and report.path:
            report.cases = ask_cases(Artifact.open(report.path), Path(cases), progress)
    return compared(reports, columns)


def ask_cases(artifact: Artifact, cases: Path, progress: Progress) -> list[CaseResult]:
    """Serves a stored artifact and asks it the cases in a file. Nothing is recorded."""
    asked = CheckOptions(settings={"gates.cases": cases, "gates.skip": []})
    with start_run(progress) as run:
        found = find_models(artifact.folder, asked, run)[0]
        if not isinstance(found, GateContext):
            raise GateError(found.gates[0].message)
        (verdict,) = run_gates(with_cases(found), ["cases"])
        if not verdict.cases:
            raise GateError(f"{artifact.folder} did not answer: {verdict.result.message}")
        return list(verdict.cases)


def _all_variants(path: Path) -> tuple[list[ArtifactReport], list[str]]:
    """Describes what a repository holds. A damaged artifact gets a row that says so."""
    if not (reports := [*map(describe_folder, find_artifact_folders(path))]):
        raise InputError(f"{path} holds no artifact; give a repository, or artifacts' folders")
    reports.sort(key=lambda report: (report.name, -report.bytes))
    return reports, short_names(reports)


def _named(first: Path, others: list[str]) -> tuple[list[ArtifactReport], list[str]]:
    """Describes the artifacts that several arguments name, and gives each a column's heading."""
    repository, letters = Repository(first), ascii_uppercase
    marks = [letters[n] if n < len(letters) else str(n + 1) for n in range(1 + len(others))]
    folder = next((other for other in others if is_artifact(Path(other))), None)
    if is_artifact(first):
        if wrong := [other for other in others if not is_artifact(Path(other))]:
            raise InputError(f"{wrong[0]} is not an artifact's folder, as {first} is")
        folders = [first, *map(Path, others)]
    elif folder and not repository.locations():
        raise InputError(
            f"{first} is not an artifact's folder, as {folder} is. To measure an artifact against "
            f"a checkpoint, run `modelkiln validate {folder} --source {first}`"
        )
    elif len(others) > 1:
        folders = [repository.root / repository.locate(name) for name in others]
    else:
        location = repository.locate(others[0])
        folders = [repository.versions(location).earlier(), repository.root / location]
        marks = ["before", "current"]
    artifacts = [Artifact.open(folder.absolute()) for folder in folders]
    reports = [ArtifactReport.of(artifact.manifest, artifact.folder) for artifact in artifacts]
    return reports, [f"{r.served_name} ({mark})" for r, mark in zip(reports, marks, strict=False)]
