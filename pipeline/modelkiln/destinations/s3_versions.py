"""Keeps the versions that a publish to S3 replaces, at the same paths as a folder repository.

None is ever deleted here: pods are pinned to them, and the bucket's owner has lifecycle rules.
"""

import hashlib
import re
from collections import defaultdict

from modelkiln.destinations.base import RemoteArtifact, StoredFile, SyncPlan
from modelkiln.destinations.bucket import Bucket
from modelkiln.repository.artifact import SIGNATURE_FILE
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import is_model_file
from modelkiln_serve.model.layout import VERSION_MARK, VERSIONS_FOLDER
from modelkiln_serve.model.manifest import MANIFEST_FILE

_IN_A_VERSION = re.compile(rf"{VERSION_MARK}(\d+)/(.+)")


def kept_versions(bucket: Bucket, location: str) -> dict[int, RemoteArtifact]:
    """Returns the kept versions that have a manifest, by number, newest first."""
    found: dict[int, dict[str, StoredFile]] = defaultdict(dict)
    for path, file in bucket.files(f"{VERSIONS_FOLDER}/{location}").items():
        if match := _IN_A_VERSION.fullmatch(path):
            found[int(match[1])][match[2]] = file
    return {
        number: RemoteArtifact(f"{bucket.url}/{_folder(location, number)}", found[number])
        for number in sorted(found, reverse=True)
        if MANIFEST_FILE in found[number]
    }


def keep_current(bucket: Bucket, sync: SyncPlan) -> str | None:
    """Copies the version that is about to be replaced, manifest last, and gives its address."""
    location, current = sync.artifact.manifest.location, sync.remote.files
    if MANIFEST_FILE not in current or _loses_nothing(sync):
        return None
    kept = kept_versions(bucket, location)
    number = max(kept, default=0)
    # An earlier try may have made this copy, and then failed before its commit.
    if kept and _is_copy(kept[number].files, current):
        return kept[number].address
    folder = _folder(location, number + 1)
    for path in bucket.files(folder).keys() - current.keys():
        bucket.delete(f"{folder}/{path}")
    for path in sorted(current, key=lambda path: path == MANIFEST_FILE):
        bucket.copy(f"{location}/{path}", f"{folder}/{path}", current[path].size)
    return f"{bucket.url}/{folder}"


def _folder(location: str, number: int) -> str:
    return f"{VERSIONS_FOLDER}/{location}/{VERSION_MARK}{number}"


def _is_copy(kept: dict[str, StoredFile], current: dict[str, StoredFile]) -> bool:
    sizes, now = ({path: file.size for path, file in each.items()} for each in (kept, current))
    manifests = {each[MANIFEST_FILE].content(MANIFEST_FILE) for each in (kept, current)}
    return sizes == now and len(manifests) == 1


def _loses_nothing(sync: SyncPlan) -> bool:
    """Tells whether a push brings the same model and settings, and replaces no edited file."""
    new, files = sync.artifact.manifest, sync.remote.files
    try:
        old = sync.remote.manifest()[0]
    except GateError:
        return False
    if (old.digest, old.serving, old.device) != (new.digest, new.serving, new.device):
        return False
    written = {entry.path: entry.sha256 for entry in old.files}
    going = {*sync.delete, *(part.path for part in sync.upload)} & files.keys()
    return all(
        hashlib.sha256(files[path].content(path)).hexdigest() == written.get(path)
        for path in going - {MANIFEST_FILE, SIGNATURE_FILE}
        if not is_model_file(path)
    )
