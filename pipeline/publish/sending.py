"""Publishing: prove, sign, compare, upload what differs, and read it back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.progress import SILENT, Progress
from pipeline.publish.base import Delivery, Part, Store, is_variant, parts_of
from pipeline.publish.destinations import open_store
from pipeline.publish.meter import metered
from pipeline.publish.retry import Transient, retrying
from pipeline.publish.signing import Signer
from pipeline.report import ArtifactReport, Report
from pipeline.repository.artifact import SIGNATURE_FILE, Artifact
from pipeline.repository.store import find_artifacts
from serve.errors import InputError, KilnError
from serve.manifest import Manifest
from serve.sizes import format_size


def check_destination(
    destination: str | Path, *, plain_http: bool = False, manifests: Sequence[Manifest] = ()
) -> None:
    """Raises unless this process may publish there, and `manifests` would find room."""
    store = open_store(destination, plain_http=plain_http)
    retrying(store, store.check_access, SILENT)
    if manifests:
        retrying(store, lambda: store.slots(manifests), SILENT)


def publish(
    path: str | Path,
    destination: str | Path,
    *,
    variant: str | None = None,
    dry_run: bool = False,
    public: bool = False,
    plain_http: bool = False,
    signer: Signer | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Publishes the artifact at `path`, or all those of the repository there."""
    artifacts = _chosen(Path(path), variant)
    report = Report(artifacts=[ArtifactReport.of(a.manifest, a.folder) for a in artifacts])
    try:
        deliveries = publish_artifacts(
            artifacts,
            destination,
            dry_run=dry_run,
            public=public,
            plain_http=plain_http,
            signer=signer,
            progress=progress,
        )
    except KilnError as error:
        raise report.failed_with(error) from error.__cause__
    for entry, delivery in zip(report.artifacts, deliveries, strict=True):
        entry.published = [] if dry_run else [delivery.address]
        entry.plan = {
            "destination": delivery.address,
            "upload": [part.path for part in delivery.upload],
            "upload_bytes": sum(part.size for part in delivery.upload),
            "keep": [part.path for part in delivery.parts if part not in delivery.upload],
            "delete": delivery.delete,
        }
        entry.lines = _in_words(delivery, dry_run)
    return report


def publish_artifacts(
    artifacts: Sequence[Artifact],
    destination: str | Path,
    *,
    dry_run: bool = False,
    public: bool = False,
    plain_http: bool = False,
    signer: Signer | None = None,
    progress: Progress = SILENT,
) -> list[Delivery]:
    """One delivery for each artifact: what was changed, or on a dry run what would be."""
    store = open_store(destination, plain_http=plain_http, public=public)
    counts = Counter(artifact.manifest.served_name for artifact in artifacts)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"two folders hold {twice[0]}; publish one of them by its own path")
    with progress.stage("Checking the files against the gate results"):
        for artifact in artifacts:
            artifact.require_proven()
    if not dry_run:
        retrying(store, store.check_access, progress)
    parcels = [(artifact, _signed_parts(artifact, signer, dry_run)) for artifact in artifacts]

    def compare() -> list[Delivery]:
        slots = store.slots([artifact.manifest for artifact in artifacts])
        return [Delivery.plan(*parcel, slot) for parcel, slot in zip(parcels, slots, strict=True)]

    with progress.stage(f"Comparing with {store.url}"):
        planned = retrying(store, compare, progress)
    if dry_run:
        return planned
    unused_plan = [planned]

    def deliver() -> None:
        # After a failure the destination is looked at again, so what arrived is not sent twice.
        deliveries = unused_plan.pop() if unused_plan else compare()
        total = sum(part.size for delivery in deliveries for part in delivery.upload)
        with metered(progress, f"Publishing to {store.url}", total) as sent:
            store.push(deliveries, sent)
        with progress.stage("Reading back"):
            _require_arrived(store, compare())

    retrying(store, deliver, progress)
    return planned


def _chosen(path: Path, variant: str | None) -> list[Artifact]:
    found = find_artifacts(path)
    if not found:
        raise InputError(f"{path} holds no artifact that modelkiln exported, so none is proven")
    chosen = [artifact for artifact in found if is_variant(artifact.manifest, variant)]
    if not chosen:
        names = ", ".join(artifact.manifest.served_name for artifact in found)
        raise InputError(f"{path} has no variant {variant!r}; it holds {names}")
    return chosen


def _signed_parts(artifact: Artifact, signer: Signer | None, dry_run: bool) -> list[Part]:
    if not signer or signer.has_signed(artifact.folder):
        return parts_of(artifact)
    if not dry_run:
        signer.sign(artifact.folder)
        return parts_of(artifact)
    *files, manifest = (part for part in parts_of(artifact) if part.path != SIGNATURE_FILE)
    to_be_made = replace(manifest, path=SIGNATURE_FILE, size=0, sha256="")
    return [*files, to_be_made, manifest]


def _require_arrived(store: Store, left_to_do: list[Delivery]) -> None:
    faults = []
    for delivery in left_to_do:
        name, held = delivery.artifact.manifest.served_name, delivery.slot.files
        for part in delivery.upload:
            faults.append(
                f"{part.path} of {name} {'differs' if part.path in held else 'is missing'}"
            )
        faults += [f"{path} of an older {name} is still there" for path in delivery.delete]
    if faults:
        raise Transient(f"reading {store.url} back shows that {'; '.join(faults[:10])}")


def _in_words(delivery: Delivery, dry_run: bool) -> list[str]:
    if not delivery.changes_anything:
        return [f"{delivery.address} is up to date"]
    kept = len(delivery.parts) - len(delivery.upload)
    if dry_run:
        return [
            f"Would change {delivery.address}, and keep {kept} files there:",
            *(f"  upload {part.path} ({format_size(part.size)})" for part in delivery.upload),
            *(f"  delete {path}" for path in delivery.delete),
        ]
    size = format_size(sum(part.size for part in delivery.upload))
    counts = f"{len(delivery.upload)} written ({size}), {kept} kept, {len(delivery.delete)} deleted"
    return [f"Files: {counts}; names and digests were read back"]
