"""Pulling: find what a source holds, and bring it into a repository that serves at once."""

from pathlib import Path

from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.address import open_destination
from modelkiln.destinations.base import Destination, RemoteArtifact, is_variant
from modelkiln.destinations.folder import open_repository
from modelkiln.destinations.meter import metered
from modelkiln.destinations.receiving import receive
from modelkiln.destinations.retry import retrying
from modelkiln.destinations.signing import Verifier
from modelkiln.reports.describe import describe
from modelkiln.reports.report import Report
from modelkiln.repository.artifact import SIGNATURE_FILE
from modelkiln_serve.common.errors import InputError, KilnError
from modelkiln_serve.model.manifest import Manifest


def pull(
    source: str | Path,
    folder: str | Path,
    *,
    variant: str | None = None,
    plain_http: bool = False,
    verifier: Verifier | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Adds every artifact at `source`, or one variant, to the repository at `folder`."""
    destination = open_destination(source, plain_http=plain_http)
    repository = open_repository(Path(folder))
    with progress.stage(f"Reading {destination.url}"):
        chosen = retrying(destination, lambda: _chosen(destination, variant), progress)
    report = Report()
    for remote, manifest, data in chosen:
        try:
            with metered(progress, f"Pulling {manifest.served_name}", manifest.total_bytes) as sent:
                artifact = receive(destination, remote, data, repository, sent, verifier, progress)
        except KilnError as error:
            raise report.failed_with(error) from error.__cause__
        entry = describe(artifact)
        entry.lines = [f"Pulled from {remote.address}; every digest matches"]
        if verifier:
            entry.gates = [*entry.gates, verifier.passed()]
        elif SIGNATURE_FILE in remote.files:
            entry.lines.append("Its signature was not checked; give --public-key or --identity")
        report.artifacts.append(entry)
    return report


def _chosen(
    destination: Destination, variant: str | None
) -> list[tuple[RemoteArtifact, Manifest, bytes]]:
    remotes = destination.find(variant and variant.rpartition(":")[2])
    found = [(remote, *remote.manifest()) for remote in remotes]
    if chosen := [item for item in found if is_variant(item[1], variant)]:
        return chosen
    if names := [remote.manifest()[0].served_name for remote in destination.find(None)]:
        raise InputError(
            f"{destination.url} has no variant {variant!r}; it holds {', '.join(sorted(names))}"
        )
    raise InputError(
        f"{destination.url} holds no artifact that modelkiln published; check the address, or "
        "make one with `modelkiln export`"
    )
