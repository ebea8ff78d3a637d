"""`publish` sends proven artifacts to a destination."""

from pathlib import Path

from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.base import SyncPlan, is_variant
from modelkiln.destinations.sending import publish_artifacts
from modelkiln.destinations.signing import Signer
from modelkiln.destinations.visibility import READERS
from modelkiln.reports.describe import describe_waiting
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.artifact import Artifact, readable
from modelkiln.repository.store import find_artifact_folders
from modelkiln_serve.common.errors import InputError, KilnError
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.digest import short_digest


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
        syncs = publish_artifacts(
            artifacts,
            destination,
            dry_run=dry_run,
            public=public,
            create_public=public,
            plain_http=plain_http,
            signer=signer,
            progress=progress,
        )
    except KilnError as error:
        raise report.failed_with(error) from error.__cause__
    for entry, sync in zip(report.artifacts, syncs, strict=True):
        entry.published = [] if dry_run else [sync.address]
        entry.replaced = [sync.replaces] if sync.replaces and not dry_run else []
        readers = {"visibility": sync.visibility, "needs_public": bool(sync.refusal)}
        entry.plan = (readers if dry_run else {}) | {
            "destination": sync.address,
            "upload": [part.path for part in sync.upload],
            "upload_bytes": sum(part.size for part in sync.upload),
            "keep": [part.path for part in sync.parts if part not in sync.upload],
            "delete": sync.delete,
        }
        entry.deleted, entry.lines = list(sync.deleted), [*_in_words(sync, dry_run), *sync.notes]
    for entry, artifact in zip(report.artifacts, artifacts, strict=True):
        entry.lines += describe_waiting(artifact)
    return report


def _chosen(path: Path, variant: str | None) -> list[Artifact]:
    folders = find_artifact_folders(path)
    if not folders:
        raise InputError(f"{path} holds no artifact that modelkiln exported, so none is proven")
    found = list(readable(folders)) if variant else []
    if chosen := [artifact for artifact in found if is_variant(artifact.manifest, variant)]:
        return chosen
    found = list(map(Artifact.open, folders))
    if variant:
        names = ", ".join(artifact.manifest.served_name for artifact in found)
        raise InputError(f"{path} has no variant {variant!r}; it holds {names}")
    return found


def _in_words(sync: SyncPlan, dry_run: bool) -> list[str]:
    lines = _changes(sync, dry_run)
    if sync.visibility:
        lines.append(f"Visibility: {sync.visibility}; {READERS[sync.visibility]}")
    return [*lines, f"Would be refused: {sync.refusal}"] if sync.refusal else lines


def _changes(sync: SyncPlan, dry_run: bool) -> list[str]:
    if not sync.changes_anything:
        return [f"{sync.address} is up to date"]
    kept = len(sync.parts) - len(sync.upload)
    if dry_run:
        old = sync.replaces and sync.replaces.digest
        return [
            f"Would change {sync.address}, and keep {kept} files there:",
            *(f"  upload {part.path} ({format_size(part.size)})" for part in sync.upload),
            *(f"  delete {path}" for path in sync.delete),
            *([f"  replace version {short_digest(old)}"] if old else []),
        ]
    size = format_size(sum(part.size for part in sync.upload))
    counts = f"{len(sync.upload)} written ({size}), {kept} kept, {len(sync.delete)} deleted"
    return [f"Files: {counts}; names and digests were read back"]
