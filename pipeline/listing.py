"""Showing a repository, and taking an artifact out of it."""

import shlex
from pathlib import Path

from pipeline.formats import get_format
from pipeline.report import ArtifactReport, Report
from pipeline.repository.artifact import Artifact
from pipeline.repository.store import Repository, find_artifacts
from serve.errors import InputError


def describe(artifact: Artifact) -> ArtifactReport:
    """The artifact's report, with the commands that serve it."""
    manifest, repository = artifact.manifest, Repository.holding(artifact)
    report = ArtifactReport.of(manifest, artifact.folder)
    if manifest.verified:
        served = repository.root if repository else artifact.folder
        report.commands = {"modelkiln": shlex.join(["modelkiln", "serve", str(served)])}
        if repository:
            report.commands |= get_format(manifest.format).server_commands(manifest, served)
    return report


def list_artifacts(path: Path) -> Report:
    artifacts = [describe(artifact) for artifact in find_artifacts(path)]
    return Report(artifacts=artifacts, lines=[] if artifacts else [f"{path} holds no artifact"])


def remove_artifact(path: Path, name: str) -> Report:
    """`name` is `name:variant`, or a plain name that has one variant."""
    if not path.is_dir():
        raise InputError(f"{path} is not a repository")
    repository = Repository(path)
    # By folder, so that an artifact with a damaged manifest can be removed too.
    folders = {
        ":".join(folder.relative_to(repository.root).as_posix().rsplit("/", 1)): folder
        for folder in repository.artifact_folders()
    }
    matches = [served for served in folders if name.strip() in (served, served.rpartition(":")[0])]
    if len(matches) != 1:
        problem = "has several variants; name one of" if matches else "is not here; the names are"
        raise InputError(f"{name} {problem}: {', '.join(matches or folders) or 'none'}")
    repository.remove(folders[matches[0]])
    plain, _, variant = matches[0].rpartition(":")
    removed = ArtifactReport(name=plain, variant=variant, served_name=matches[0], path=None)
    return Report(artifacts=[removed.model_copy(update={"lines": ["Removed"]})])
