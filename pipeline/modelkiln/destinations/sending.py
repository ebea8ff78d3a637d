"""Publishes artifacts: checks and signs them, uploads what differs, and reads it back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from modelkiln.common.progress import SILENT, Progress
from modelkiln.common.retry import Transient, retrying
from modelkiln.destinations.address import open_destination
from modelkiln.destinations.base import Destination, LocalFile, SyncPlan, local_files, metered
from modelkiln.destinations.signing import Signer
from modelkiln.destinations.visibility import refusal, restriction
from modelkiln.repository.artifact import SIGNATURE_FILE, Artifact
from modelkiln.repository.replacing import Replaced
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import MANIFEST_FILE, ArtifactId, SourceTerms


def check_destination(
    address: str | Path,
    *,
    plain_http: bool = False,
    public: bool = False,
    coming: Sequence[ArtifactId] = (),
    terms: SourceTerms | None = None,
) -> list[str]:
    """Raises unless the `coming` artifacts may be published there. Returns `shared_places`."""
    destination = open_destination(address, plain_http=plain_http, public=public)
    retrying(destination, destination.check_access, SILENT)
    if coming:
        retrying(destination, lambda: destination.check_names(coming), SILENT)
    if terms:
        _refuse_exposure(destination, {each.served_name: terms for each in coming}, SILENT)
    return destination.shared_places(coming)


def _refuse_exposure(
    destination: Destination, sources: Mapping[str, SourceTerms], progress: Progress
) -> None:
    """Raises if others might read private or gated weights. `sources` is keyed by served name."""
    if destination.may_be_public or not any(map(restriction, sources.values())):
        return
    visibility = retrying(destination, destination.visibility, progress)
    for name, terms in sources.items():
        if reason := refusal(name, terms, destination.url, visibility):
            raise InputError(reason)


def _with_visibility(destination: Destination, syncs: list[SyncPlan]) -> list[SyncPlan]:
    visibility, told = destination.visibility(), []
    for sync in syncs:
        manifest = sync.artifact.manifest
        reason = refusal(manifest.served_name, manifest.source, destination.url, visibility)
        reason = None if destination.may_be_public else reason
        told.append(replace(sync, visibility=visibility, refusal=reason))
    return told


def publish_artifacts(
    artifacts: Sequence[Artifact],
    address: str | Path,
    *,
    dry_run: bool = False,
    public: bool = False,
    create_public: bool = False,
    plain_http: bool = False,
    signer: Signer | None = None,
    progress: Progress = SILENT,
) -> list[SyncPlan]:
    """Publishes the artifacts, reads them back, and returns each one's plan.

    A plan says what was changed or, on a dry run, what would be.
    """
    destination = open_destination(address, plain_http=plain_http, public=public)
    destination.creates_public |= create_public
    counts = Counter(artifact.manifest.served_name for artifact in artifacts)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"two folders hold {twice[0]}; publish one of them by its own path")
    with progress.stage("Checking the files against the gate results"):
        for artifact in artifacts:
            artifact.require_proven()
    if not dry_run:
        retrying(destination, destination.check_access, progress)
        sources = {each.manifest.served_name: each.manifest.source for each in artifacts}
        _refuse_exposure(destination, sources, progress)
    parcels = [(artifact, _signed_files(artifact, signer, dry_run)) for artifact in artifacts]

    def compare() -> list[SyncPlan]:
        remotes = destination.remotes([artifact.manifest for artifact in artifacts])
        return [
            SyncPlan.between(*parcel, remote)
            for parcel, remote in zip(parcels, remotes, strict=True)
        ]

    with progress.stage(f"Comparing with {destination.url}"):
        planned = retrying(destination, lambda: list(map(_with_replaced, compare())), progress)
    if dry_run:
        return retrying(destination, lambda: _with_visibility(destination, planned), progress)
    unused_plan = [planned]

    def deliver() -> None:
        # A retry compares again, so that files which already arrived are not sent twice.
        syncs = unused_plan.pop() if unused_plan else compare()
        total = sum(part.size for sync in syncs for part in sync.upload)
        with metered(progress, f"Publishing to {destination.url}", total) as sent:
            destination.push(syncs, sent)
        with progress.stage("Reading back"):
            _require_arrived(destination, compare())

    retrying(destination, deliver, progress)
    return list(map(destination.outcome, planned))


def _with_replaced(sync: SyncPlan) -> SyncPlan:
    """Records in the plan which version it replaces. A new card or signature replaces none."""
    if MANIFEST_FILE not in sync.remote.files or sync.parts[-1] not in sync.upload:
        return sync
    old = Replaced.of(sync.address, lambda: sync.remote.manifest()[0], None)
    return sync if old.digest == sync.artifact.manifest.digest else replace(sync, replaces=old)


def _signed_files(artifact: Artifact, signer: Signer | None, dry_run: bool) -> list[LocalFile]:
    if not signer or signer.has_signed(artifact.folder):
        return local_files(artifact)
    if not dry_run:
        signer.sign(artifact.folder)
        return local_files(artifact)
    *files, manifest = (part for part in local_files(artifact) if part.path != SIGNATURE_FILE)
    to_be_made = replace(manifest, path=SIGNATURE_FILE, size=0, sha256="")
    return [*files, to_be_made, manifest]


def _require_arrived(destination: Destination, left_to_do: list[SyncPlan]) -> None:
    faults = []
    for sync in left_to_do:
        name, held = sync.artifact.manifest.served_name, sync.remote.files
        for part in sync.upload:
            faults.append(
                f"{part.path} of {name} {'differs' if part.path in held else 'is missing'}"
            )
        faults += [f"{path} of an older {name} is still there" for path in sync.delete]
    if faults:
        raise Transient(f"reading {destination.url} back shows that {'; '.join(faults[:10])}")
