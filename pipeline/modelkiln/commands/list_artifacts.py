"""`list` shows a repository."""

from pathlib import Path

from modelkiln.commands import StrPath
from modelkiln.reports.describe import describe_abandoned, describe_folder
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.figures import date_of, source_name
from modelkiln.repository.store import Repository, find_artifact_folders
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.digest import short_digest
from modelkiln_serve.model.layout import (
    is_artifact,
    kept_versions,
    root_of,
    served_name_at,
    waiting_folder,
)

_HEADINGS = ["Artifact", "Version", "Digest", "Exported", "Source", "Size", "State"]


def list_artifacts(path: StrPath = "models", *, versions: bool = False) -> Report:
    """Lists a repository's artifacts with their gate results, and with `versions` the kept ones."""
    folders = find_artifact_folders(Path(path))
    artifacts = (
        _with_versions(Path(path), folders) if versions else [*map(describe_folder, folders)]
    )
    lines = describe_abandoned(Path(path))
    if not artifacts:
        return Report(lines=[f"{path} holds no artifact", *lines])
    table = [_HEADINGS, *map(_row, artifacts)] if versions else []
    return Report(artifacts=artifacts, table=table, brief=versions, lines=lines)


def _with_versions(path: Path, folders: list[Path]) -> list[ArtifactReport]:
    repository, reports = Repository(path), []
    places = {repository.root / location for location in repository.locations()}
    for folder in sorted({*folders, *places}):
        root = repository.root if folder in places else root_of(folder)
        location = folder.relative_to(root).as_posix() if root else ""
        numbered: dict[Path, int | None] = {folder: 0}
        if root:
            numbered[waiting_folder(root, location)] = None
            numbered |= {kept: n for n, kept in enumerate(kept_versions(root, location), 1)}
        for version in filter(is_artifact, numbered):
            reports.append(report := describe_folder(version))
            report.version, report.waiting = numbered[version], numbered[version] is None
            if root and not report.source:
                report.served_name = served_name_at(location)
    return reports


def _row(artifact: ArtifactReport) -> list[str]:
    source, failed = artifact.source, [g.gate for g in artifact.gates if g.status == "failed"]
    return [
        artifact.served_name,
        "waiting" if artifact.waiting else str(artifact.version or "current"),
        short_digest(artifact.digest or ""),
        date_of(artifact.created) if artifact.created else "",
        (source.adapter or source_name(source)) if source else "",
        format_size(artifact.bytes) if artifact.bytes else "",
        f"failed {failed[0]}" if failed else "proven" if artifact.verified else "deferred",
    ]
