"""Publishing: prove, sign, compare, upload what differs, and read it back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.address import open_store
from modelkiln.destinations.base import Delivery, Part, Store, parts_of
from modelkiln.destinations.meter import metered
from modelkiln.destinations.retry import Transient, retrying
from modelkiln.destinations.signing import Signer
from modelkiln.repository.artifact import SIGNATURE_FILE, Artifact
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import Manifest


def check_destination(
    destination: str | Path, *, plain_http: bool = False, manifests: Sequence[Manifest] = ()
) -> None:
    """Raises unless this process may publish there, and `manifests` would find room."""
    store = open_store(destination, plain_http=plain_http)
    retrying(store, store.check_access, SILENT)
    if manifests:
        retrying(store, lambda: store.slots(manifests), SILENT)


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
