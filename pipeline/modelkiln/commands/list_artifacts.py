"""`list`: shows a repository."""

from pathlib import Path

from modelkiln.commands.arguments import Place
from modelkiln.reports.describe import describe
from modelkiln.reports.report import Report
from modelkiln.repository.store import find_artifacts


def list_artifacts(path: Place = "models") -> Report:
    """The artifacts of a repository, with their recorded gate results."""
    artifacts = [describe(artifact) for artifact in find_artifacts(Path(path))]
    return Report(artifacts=artifacts, lines=[] if artifacts else [f"{path} holds no artifact"])
