"""`remove` takes an artifact out of a repository."""

from pathlib import Path

from modelkiln.commands import StrPath
from modelkiln.reports.describe import describe_deletions
from modelkiln.reports.report import Report
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import InputError


def remove(path: StrPath, name: str, *, versions: bool = False, waiting: bool = False) -> Report:
    """Removes an artifact and all its versions from a repository.

    `name` is `name:variant`, or a plain name that has one variant. With `versions`, only the kept
    versions go; with `waiting`, only the export that waits for `smoke`.
    """
    repository = Repository(Path(path))
    location = repository.locate(name)
    with repository.locked():
        held = repository.versions(location)
        if waiting and held.waiting not in held.folders():
            raise InputError(f"no export of {name} waits; `modelkiln list --versions` shows all")
        chosen = [held.waiting] * waiting + held.kept * versions
        deleted = repository.remove(location, chosen if versions or waiting else held.folders())
    line = f"Removed {len(deleted)} version{'s' * (len(deleted) != 1)}"
    return Report(artifacts=[describe_deletions(location, deleted, line)])
