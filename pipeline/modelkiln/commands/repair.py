"""`repair` writes a repository's serving configs again."""

from pathlib import Path

from modelkiln.commands import StrPath
from modelkiln.reports.describe import describe_folder
from modelkiln.reports.report import Report
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import InputError


def repair(path: StrPath = "models") -> Report:
    """Derives the configs from the manifests, and reports the artifacts that are damaged.

    Files that are hard-linked between versions become separate copies.
    """
    repository = Repository(Path(path))
    if not (folders := repository.artifact_folders()):
        raise InputError(f"{path} is not a repository, or holds no artifact")
    written = repository.write_configs(afresh=True)
    with repository.locked():
        for versions in map(repository.versions, repository.locations()):
            versions.separate(versions.folders())
    damaged = [made for made in map(describe_folder, folders) if not made.verified]
    return Report(artifacts=damaged, lines=[f"Wrote {repository.root / file}" for file in written])
