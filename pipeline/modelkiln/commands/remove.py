"""`remove`: takes an artifact out of a repository."""

from pathlib import Path

from modelkiln.commands.arguments import Place
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.store import Repository
from modelkiln_serve.model.layout import kept_versions, served_name_at


def remove(path: Place, name: str, *, versions: bool = False) -> Report:
    """Takes `name:variant`, or a plain name with one variant, out, with its kept versions.

    With `versions`, only those go.
    """
    repository = Repository(Path(path))
    location = repository.locate(name)
    count = len(kept_versions(repository.root, location))
    repository.remove(location, only_versions=versions)
    kept = f"{count} kept version{'s' * (count != 1)}"
    line = f"Removed {kept}" if versions else f"Removed, with {kept}" if count else "Removed"
    plain, _, variant = (served := served_name_at(location)).rpartition(":")
    removed = ArtifactReport(name=plain, variant=variant, served_name=served, path=None)
    return Report(artifacts=[removed.model_copy(update={"lines": [line]})])
