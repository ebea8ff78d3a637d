"""The report of an artifact that is on disk."""

import shlex

from modelkiln.reports.report import ArtifactReport
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers import consumers_of
from modelkiln.repository.store import Repository


def describe(artifact: Artifact) -> ArtifactReport:
    """The artifact's report, with the commands that serve it."""
    manifest, repository = artifact.manifest, Repository.holding(artifact)
    report = ArtifactReport.of(manifest, artifact.folder)
    if manifest.verified:
        served = repository.root if repository else artifact.folder
        report.commands = {"modelkiln": shlex.join(["modelkiln", "serve", str(served)])}
        if repository:
            report.commands |= {
                consumer.title(manifest): consumer.repository_command(manifest, served)
                for consumer in consumers_of(manifest)
            }
    return report
