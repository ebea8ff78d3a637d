"""`rollback`: puts a kept version back."""

from pathlib import Path

from modelkiln.commands.arguments import Place
from modelkiln.reports.describe import describe
from modelkiln.reports.report import Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.replacing import noting_replaced
from modelkiln.repository.store import Repository
from modelkiln.repository.versions import kept_version
from modelkiln_serve.common.errors import GateError


def rollback(path: Place, name: str, *, to: int = 1) -> Report:
    """Makes version `to` the current one, which is kept. So a second rollback undoes the first."""
    repository = Repository(Path(path))
    location = repository.locate(name)
    with repository.locked():
        kept = Artifact.open(kept_version(repository.root, location, to))
        if changes := kept.changes():
            raise GateError(
                f"version {to} of {name} is damaged: {'; '.join(changes)}; choose another with "
                "--to, or export it again"
            )
        with noting_replaced(repository, [kept.manifest]) as replaced:
            made = describe(repository.restore(kept))
    made.replaced = list(replaced.values())
    if made.verified:
        made.lines.append(
            "Rolled back. A running server takes it on SIGHUP or POST /v1/config/reload"
        )
    else:
        made.lines.append("Rolled back. It is not served until `modelkiln smoke` proves it")
    return Report(artifacts=[made])
