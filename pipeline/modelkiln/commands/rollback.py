"""`rollback` puts a kept version back."""

from pathlib import Path

from modelkiln.commands import StrPath
from modelkiln.reports.describe import describe_placed
from modelkiln.reports.report import Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import GateError


def rollback(path: StrPath, name: str, *, to: int | None = None) -> Report:
    """Swaps the current version with version `to`, by default the last one that was proven.

    So a second rollback undoes the first.
    """
    repository = Repository(Path(path))
    location = repository.locate(name)
    with repository.locked():
        versions = repository.versions(location)
        kept = Artifact.open(versions.earlier(to))
        if damage := kept.damage():
            raise GateError(
                f"version {versions.kept.index(kept.folder) + 1} of {name} is damaged: "
                f"{'; '.join(damage)}; choose another with --to, or export it again"
            )
        made = describe_placed(repository.restore(kept))
    if made.verified:
        made.lines.append(
            "Rolled back. A running server takes it on SIGHUP or POST /v1/config/reload"
        )
    else:
        made.lines.append("Rolled back. It is not served until `modelkiln smoke` proves it")
    return Report(artifacts=[made])
