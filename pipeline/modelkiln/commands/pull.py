"""`pull` fetches published artifacts into a repository that is ready to serve."""

import re
from pathlib import Path

from modelkiln.common.progress import SILENT, Progress
from modelkiln.common.retry import retrying
from modelkiln.destinations.address import open_destination
from modelkiln.destinations.base import Destination, RemoteArtifact, is_variant, metered
from modelkiln.destinations.folder import open_repository
from modelkiln.destinations.receiving import receiving, require_sound
from modelkiln.destinations.signing import Verifier
from modelkiln.reports.describe import describe_placed
from modelkiln.reports.report import Report, combined
from modelkiln.repository.artifact import SIGNATURE_FILE
from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError
from modelkiln_serve.model.manifest import Manifest


def pull(
    source: str | Path,
    folder: str | Path,
    *,
    variant: str | None = None,
    digest: str | None = None,
    plain_http: bool = False,
    verifier: Verifier | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Adds every artifact at `source`, or one variant, to the repository at `folder`.

    With `digest`, only the model that has it is taken.
    """
    if digest is not None and not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise InputError(
            f"--digest {digest!r} is not sha256: and 64 digits, as `list --json` shows"
        )
    destination = open_destination(source, plain_http=plain_http)
    repository = open_repository(Path(folder))
    with progress.stage(f"Reading {destination.url}"):
        chosen, errors = retrying(
            destination, lambda: _matching_artifacts(destination, variant, digest), progress
        )
    if digest:
        held = ", ".join(f"{m.served_name} as {m.digest}" for _, m, _ in chosen)
        if not (chosen := [item for item in chosen if item[1].digest == digest]):
            raise GateError(f"{destination.url} does not hold {digest}; it holds {held}")
    for item in list(chosen):
        try:
            repository.check_changeable(item[1])
        except MachineError as error:  # The others may still come in.
            errors.append(error)
            chosen.remove(item)
    report = Report()
    with receiving(repository, [manifest for _, manifest, _ in chosen]) as delivery:
        for remote, manifest, data in chosen:
            try:
                label = f"Pulling {manifest.served_name}"
                with metered(progress, label, manifest.total_bytes) as sent:
                    delivery.download(destination, remote, data, sent, verifier, progress)
            except GateError as error:  # The others may be whole.
                errors.append(error)
            except KilnError as error:
                errors.append(error)
                break
    remotes = {manifest.location: remote for remote, manifest, _ in chosen}
    for artifact in delivery.added:
        entry, location = describe_placed(artifact), artifact.manifest.location
        entry.lines.append(f"Pulled from {remotes[location].address}; every digest matches")
        if verifier:
            entry.gates = [*entry.gates, verifier.passed()]
        elif SIGNATURE_FILE in remotes[location].files:
            entry.lines.append("Its signature was not checked; give --public-key or --identity")
        report.artifacts.append(entry)
    if errors:
        raise report.failed_with(combined(errors)) from errors[0].__cause__
    return report


def _matching_artifacts(
    destination: Destination, variant: str | None, digest: str | None
) -> tuple[list[tuple[RemoteArtifact, Manifest, bytes]], list[KilnError]]:
    """Returns the sound artifacts that match `variant`, and the errors of the damaged ones.

    If a variant was asked for and is sound, the damage to others is not reported.
    """
    found = []
    damaged: list[KilnError] = []
    bare = variant and variant.rpartition(":")[2]
    for remote in destination.find_digest(bare, digest) if digest else destination.find(bare):
        try:
            manifest, data = remote.manifest()
            require_sound(manifest, remote)
            found.append((remote, manifest, data))
        except GateError as error:
            damaged.append(error)
    # Keep one artifact for each location, since a later copy would replace an earlier one.
    chosen = {item[1].location: item for item in found if is_variant(item[1], variant)}
    if chosen:
        return list(chosen.values()), [] if variant else damaged
    if damaged:
        raise combined(damaged)
    if names := [remote.manifest()[0].served_name for remote in destination.find(None)]:
        raise InputError(
            f"{destination.url} has no variant {variant!r}; it holds {', '.join(sorted(names))}"
        )
    raise InputError(
        f"{destination.url} holds no artifact that modelkiln published; check the address, or "
        "make one with `modelkiln export`"
    )
