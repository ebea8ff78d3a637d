"""What a commit must change so that the version which it replaces is kept."""

from pathlib import Path

from modelkiln.repository.artifact import Artifact
from modelkiln.repository.transaction import Change, Move
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.layout import (
    VERSION_MARK,
    VERSIONS_FOLDER,
    is_artifact,
    kept_versions,
    served_name_at,
    version_number,
)
from modelkiln_serve.model.manifest import Manifest, read_manifest


def kept_version(root: Path, location: str, number: int) -> Path:
    """1 is the one before the current version."""
    kept, name = kept_versions(root, location), served_name_at(location)
    if not kept:
        raise InputError(f"no earlier version of {name} is kept; an export over it keeps one")
    if not 1 <= number <= len(kept):
        raise InputError(f"{name} has no version {number}; `modelkiln list --versions` shows them")
    return kept[number - 1]


def setting_aside(root: Path, location: str) -> dict[str, Change]:
    """Makes the current version the first of the kept ones."""
    if not is_artifact(root / location):
        return {}
    number = max(map(version_number, kept_versions(root, location)), default=0) + 1
    return {f"{VERSIONS_FOLDER}/{location}/{VERSION_MARK}{number}": Move(location)}


def making_way(root: Path, coming: Manifest, keep: int) -> dict[str, Change]:
    """Keeps up to `keep` versions. One that is unproven or damaged never pushes out a good one."""
    current, kept = root / coming.location, kept_versions(root, coming.location)
    present = [current] * is_artifact(current) + kept
    candidates = [folder for folder in present if not serves_alike(folder, coming)]
    if 0 < keep < len(candidates):
        candidates.sort(key=lambda folder: not _is_good(folder))
    # Until `smoke` proves the same model again, its proven twin stays without counting.
    twins = [folder for folder in candidates if keep and serves_alike(folder, coming, proven=True)]
    staying = twins[:1] + [folder for folder in candidates if folder not in twins][:keep]
    changes = setting_aside(root, coming.location) if current in staying else {}
    return changes | _deleting(root, [folder for folder in kept if folder not in staying])


def without_twins(root: Path, proven: Manifest) -> dict[str, Change]:
    kept = kept_versions(root, proven.location)
    return _deleting(root, [folder for folder in kept if serves_alike(folder, proven)])


def _deleting(root: Path, folders: list[Path]) -> dict[str, Change]:
    return dict.fromkeys(folder.relative_to(root).as_posix() for folder in folders)


def serves_alike(folder: Path, new: Manifest, *, proven: bool = False) -> bool:
    """The same model and settings, proven again, are no new version."""
    try:
        old = read_manifest(folder)
    except GateError:
        return False
    alike = (old.digest, old.serving, old.device) == (new.digest, new.serving, new.device)
    return alike and (proven or new.verified or not old.verified)


def _is_good(folder: Path) -> bool:
    try:
        Artifact.open(folder).require_proven()
    except GateError:
        return False
    return True
