"""The contract of a destination. It names each file by its path within the artifact."""

import hashlib
import shlex
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from modelkiln.common.progress import Progress
from modelkiln.destinations.visibility import Visibility
from modelkiln.repository.artifact import SIGNATURE_FILE, Artifact
from modelkiln.repository.replacing import Deleted, Replaced
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.digest import file_sha256
from modelkiln_serve.model.manifest import (
    MANIFEST_FILE,
    MAX_MANIFEST_BYTES,
    ArtifactId,
    Manifest,
    parse_manifest,
)

CHUNK_BYTES = 2**20

Sent = Callable[[int], None]
"""A progress callback that takes the number of bytes just transferred."""


@contextmanager
def metered(progress: Progress, label: str, total: int) -> Iterator[Sent]:
    """Shows a progress stage of `total` bytes, and yields a `Sent` that any thread may call."""
    done, lock = 0, threading.Lock()
    with progress.stage(label) as advance:

        def sent(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                advance(min(done, total), total)

        yield sent


def is_variant(manifest: Manifest, wanted: str | None) -> bool:
    """Tells whether `--variant` selects this manifest. With no `--variant`, every one matches.

    `name:variant` is accepted too, for a repository of several models.
    """
    return wanted in (None, manifest.variant, manifest.served_name)


def file_chunks(file: Path, start: int = 0) -> Iterator[bytes]:
    with file.open("rb") as stream:
        stream.seek(start)
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


@dataclass(frozen=True)
class LocalFile:
    """A local file, with the digest that it must have."""

    path: str
    file: Path
    size: int
    sha256: str

    def chunks(self) -> Iterator[bytes]:
        """Yields the file's bytes, and raises before finishing if their digest is not `sha256`."""
        digest, left = hashlib.sha256(), self.size
        for chunk in file_chunks(self.file):
            digest.update(chunk)
            left -= len(chunk)
            if left < 0:
                break
            yield chunk
        if digest.hexdigest() != self.sha256:
            raise self.changed()

    def changed(self) -> GateError:
        return GateError(f"{self.file} changed while it was being published; publish again")


def local_files(artifact: Artifact) -> list[LocalFile]:
    """Lists the files to publish for an artifact.

    The manifest comes last, because its presence is what makes the other files an artifact.
    """
    folder = artifact.folder
    parts = [LocalFile(e.path, folder / e.path, e.size, e.sha256) for e in artifact.manifest.files]
    for name in (SIGNATURE_FILE, MANIFEST_FILE):
        if (file := folder / name).is_file():
            parts.append(LocalFile(name, file, file.stat().st_size, file_sha256(file)))
    return parts


@dataclass(frozen=True)
class StoredFile:
    size: int
    read: Callable[[int], Iterator[bytes]]
    """Streams the file's bytes from an offset."""
    matches: Callable[[LocalFile], bool]
    """Compares it with a local file, by a digest from the destination or by reading it."""

    def content(self, origin: str) -> bytes:
        """Reads a small file whole, such as a manifest, a signature, a card or a config."""
        data = bytearray()
        for chunk in self.read(0):
            data += chunk
            if max(len(data), self.size) > MAX_MANIFEST_BYTES:
                raise GateError(f"{origin} is over the limit of {MAX_MANIFEST_BYTES} bytes")
        return bytes(data)


@dataclass(frozen=True)
class RemoteArtifact:
    """The place of one artifact at a destination, and what lies there now."""

    address: str
    files: dict[str, StoredFile]
    permanent_address: str | None = None
    """An address that still gives these files after others have replaced them."""

    def holds(self, part: LocalFile) -> bool:
        stored = self.files.get(part.path)
        return stored is not None and stored.size == part.size and stored.matches(part)

    def manifest(self) -> tuple[Manifest, bytes]:
        origin = f"{MANIFEST_FILE} of {self.address}"
        if MANIFEST_FILE not in self.files:
            raise GateError(f"{origin} is missing; publish it again")
        data = self.files[MANIFEST_FILE].content(origin)
        return parse_manifest(data, origin), data

    def readable_manifest(self) -> Manifest | None:
        """Gives the manifest, unless it is missing or damaged."""
        with suppress(GateError):
            return self.manifest()[0]
        return None


def refuse_another_model(remote: RemoteArtifact, coming: ArtifactId) -> None:
    """Raises if the place holds a model with another name.

    This protects places that are named by the variant alone. A damaged manifest may be replaced.
    """
    if (held := remote.readable_manifest()) and held.name != coming.name:
        raise InputError(
            f"{remote.address} holds {held.served_name}, which {coming.served_name} would "
            f"replace; give each model its own repo or tag, or export it with "
            f"--name {held.name} if it is a new version of that one"
        )


@dataclass(frozen=True)
class SyncPlan:
    """The uploads and deletions that make a place at a destination hold exactly one artifact."""

    artifact: Artifact
    remote: RemoteArtifact
    parts: list[LocalFile]
    upload: list[LocalFile]
    delete: list[str]
    visibility: Visibility | None = None
    """Who can read the destination. Only a dry run sets this and `refusal`."""
    refusal: str | None = None
    """Why publishing there needs `--public`, if it does."""
    replaces: Replaced | None = None
    deleted: Sequence[Deleted] = ()
    """The kept versions that the push deleted there."""
    notes: Sequence[str] = ()

    @classmethod
    def between(
        cls, artifact: Artifact, parts: list[LocalFile], remote: RemoteArtifact
    ) -> "SyncPlan":
        upload = [part for part in parts if not remote.holds(part)]
        delete = sorted(remote.files.keys() - {part.path for part in parts})
        return cls(artifact, remote, parts, upload, delete)

    @property
    def address(self) -> str:
        return self.remote.address

    @property
    def changes_anything(self) -> bool:
        return bool(self.upload or self.delete)


class Destination(ABC):
    """A place to publish artifacts to and pull them from.

    Callers run its methods inside `translate_errors()` and may retry them, so each must be safe to
    repeat.
    """

    url: str
    """The address for messages and reports. It holds no secret."""
    may_be_public = False
    """Whether the user said that others may read what goes here."""
    creates_public = False
    """Whether the user said that the place, if it has to be made, is to be public."""

    def translate_errors(self) -> AbstractContextManager[None]:
        """Turns the client library's errors into ours: `Transient` where a retry may help."""
        return nullcontext()

    def shared_places(self, coming: Sequence[ArtifactId]) -> list[str]:
        """Names the place that each artifact would take, if another model could take it too.

        The list is empty where a place follows from the whole `name:variant`.
        """
        return []

    def way_back(self, sync: SyncPlan) -> str | None:
        """Returns the command that pulls the version a push replaced, if that is still here."""
        if not (address := sync.remote.permanent_address):
            return None
        variant = [] if "@sha256:" in address else ["--variant", sync.artifact.manifest.variant]
        return shlex.join(["modelkiln", "pull", address, "models", *variant])

    def outcome(self, sync: SyncPlan) -> SyncPlan:
        """Returns the plan after its push, completed with what the push replaced or deleted."""
        if sync.replaces and sync.replaces.digest:
            sync.replaces.restore = self.way_back(sync)
        return sync

    @abstractmethod
    def check_access(self) -> None:
        """Raises unless this process may publish here. Leaves nothing behind."""

    @abstractmethod
    def visibility(self) -> Visibility:
        """Tells who can read what is published here."""

    @abstractmethod
    def check_names(self, coming: Sequence[ArtifactId]) -> None:
        """Raises if the artifacts' names alone show that they cannot go here together."""

    @abstractmethod
    def remotes(self, manifests: Sequence[Manifest]) -> list[RemoteArtifact]:
        """Reads afresh what lies at each artifact's place. Raises if they cannot coexist here."""

    @abstractmethod
    def push(self, syncs: Sequence[SyncPlan], sent: Sent) -> None:
        """Carries out the plans. If it is interrupted, `find` must still give a whole version."""

    @abstractmethod
    def find(self, variant: str | None) -> list[RemoteArtifact]:
        """Lists the artifacts here. `variant` only saves work: others may be returned too."""

    def find_digest(self, variant: str | None, digest: str) -> list[RemoteArtifact]:
        """Lists artifacts like `find`, but may return an earlier version that has this digest."""
        return self.find(variant)
