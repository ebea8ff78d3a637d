"""The contract of a destination. Files cross it under their paths in the artifact."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from modelkiln.common.digests import file_sha256
from modelkiln.repository.artifact import SIGNATURE_FILE, Artifact
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.manifest import (
    MANIFEST_FILE,
    MAX_MANIFEST_BYTES,
    Manifest,
    parse_manifest,
)

CHUNK_BYTES = 2**20

Sent = Callable[[int], None]
"""Takes a number of bytes that were just moved."""


def is_variant(manifest: Manifest, wanted: str | None) -> bool:
    """`--variant` also takes `name:variant`, for a repository of several models."""
    return wanted in (None, manifest.variant, manifest.served_name)


def file_chunks(file: Path, start: int = 0) -> Iterator[bytes]:
    with file.open("rb") as stream:
        stream.seek(start)
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


@dataclass(frozen=True)
class Part:
    """A local file, with the digest that it must have."""

    path: str
    file: Path
    size: int
    sha256: str

    def chunks(self) -> Iterator[bytes]:
        """Raises, at the latest in place of its end, if the file is no longer the proven one."""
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


def parts_of(artifact: Artifact) -> list[Part]:
    """The manifest comes last, because it makes the others an artifact."""
    folder = artifact.folder
    parts = [Part(e.path, folder / e.path, e.size, e.sha256) for e in artifact.manifest.files]
    for name in (SIGNATURE_FILE, MANIFEST_FILE):
        if (file := folder / name).is_file():
            parts.append(Part(name, file, file.stat().st_size, file_sha256(file)))
    return parts


@dataclass(frozen=True)
class StoredFile:
    size: int
    read: Callable[[int], Iterator[bytes]]
    """Streams from an offset."""
    matches: Callable[[Part], bool]
    """Goes by a digest that the destination computed, or by the bytes themselves."""

    def content(self, origin: str) -> bytes:
        """For manifests, signatures, cards and configs."""
        data = bytearray()
        for chunk in self.read(0):
            data += chunk
            if max(len(data), self.size) > MAX_MANIFEST_BYTES:
                raise GateError(f"{origin} is over the limit of {MAX_MANIFEST_BYTES} bytes")
        return bytes(data)


@dataclass(frozen=True)
class Slot:
    """The place of one artifact at a destination, and what lies there now."""

    address: str
    files: dict[str, StoredFile]

    def holds(self, part: Part) -> bool:
        stored = self.files.get(part.path)
        return stored is not None and stored.size == part.size and stored.matches(part)

    def manifest(self) -> tuple[Manifest, bytes]:
        origin = f"{MANIFEST_FILE} of {self.address}"
        if MANIFEST_FILE not in self.files:
            raise GateError(f"{origin} is missing; publish it again")
        data = self.files[MANIFEST_FILE].content(origin)
        return parse_manifest(data, origin), data


@dataclass(frozen=True)
class Delivery:
    """What it takes to make a slot hold exactly one artifact."""

    artifact: Artifact
    slot: Slot
    parts: list[Part]
    upload: list[Part]
    delete: list[str]

    @classmethod
    def plan(cls, artifact: Artifact, parts: list[Part], slot: Slot) -> "Delivery":
        upload = [part for part in parts if not slot.holds(part)]
        delete = sorted(slot.files.keys() - {part.path for part in parts})
        return cls(artifact, slot, parts, upload, delete)

    @property
    def address(self) -> str:
        return self.slot.address

    @property
    def changes_anything(self) -> bool:
        return bool(self.upload or self.delete)


class Store(ABC):
    """A destination. Its methods run inside `explaining()`, and any of them may be repeated."""

    url: str
    """For messages and reports: it holds no secret."""

    def explaining(self) -> AbstractContextManager[None]:
        """Turns the client library's errors into ours: `Transient` where a retry may help."""
        return nullcontext()

    @abstractmethod
    def check_access(self) -> None:
        """Raises unless this process may publish here. Leaves nothing behind."""

    @abstractmethod
    def slots(self, manifests: Sequence[Manifest]) -> list[Slot]:
        """Where each would go, read afresh. Raises if they cannot go here together."""

    @abstractmethod
    def push(self, deliveries: Sequence[Delivery], sent: Sent) -> None:
        """Carries them out. Wherever it is cut short, `find` still gives a whole version."""

    @abstractmethod
    def find(self, variant: str | None) -> list[Slot]:
        """The artifacts that are here. `variant` only saves work: others may be among them."""
