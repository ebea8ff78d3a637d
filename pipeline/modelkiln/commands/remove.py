"""`remove`: takes an artifact out of a repository."""

from pathlib import Path

from modelkiln.commands.arguments import Place
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import InputError


def remove(path: Place, name: str) -> Report:
    """Takes `name:variant`, or a plain name with one variant, out of a repository."""
    path = Path(path)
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
