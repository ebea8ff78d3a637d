"""Moves artifacts between machines, through a shared folder or an S3 prefix.

Files are named by their digests, so a retried task repeats no upload and spoils no other's.
"""

import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.common.digests import file_digests
from modelkiln.destinations.base import LocalFile
from modelkiln.destinations.visibility import Visibility
from modelkiln_serve.common.errors import InputError, KilnError, MachineError

if TYPE_CHECKING:
    from modelkiln.destinations.bucket import Bucket

Listing = dict[str, str]
"""Maps each file of a folder to its digest."""

_MARK = "driver"


class Exchange(ABC):
    """A folder or prefix that belongs to one command. It is pickled for the tasks."""

    address: str

    def put(self, folder: Path) -> Listing:
        listing, present = file_digests(folder), self._names()
        for name, digest in listing.items():
            if digest not in present:
                self._upload(folder / name, digest)
        return listing

    def get(self, listing: Listing, folder: Path) -> None:
        self.check_shared()
        for name, digest in listing.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._download(digest, folder / name)
        for name, digest in file_digests(folder, listing).items():
            if digest != listing[name]:
                raise MachineError(f"{name} changed on its way through {self.address}; run again")

    def check_shared(self) -> None:
        if _MARK not in self._names():
            raise MachineError(
                f"{self.address} is not the same place on every node; give --exchange a folder "
                "that all of them mount, or an s3:// prefix"
            )

    @abstractmethod
    def visibility(self) -> Visibility: ...

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def remove(self) -> None: ...

    @abstractmethod
    def _names(self) -> set[str]: ...

    @abstractmethod
    def _upload(self, file: Path, digest: str) -> None: ...

    @abstractmethod
    def _download(self, digest: str, file: Path) -> None: ...


class FolderExchange(Exchange):
    def __init__(self, folder: Path) -> None:
        self._folder, self.address = folder, str(folder)

    def visibility(self) -> Visibility:
        return "private"

    def open(self) -> None:
        self._folder.mkdir(parents=True)
        (self._folder / _MARK).touch()

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _names(self) -> set[str]:
        return {file.name for file in self._folder.glob("*")}

    def _upload(self, file: Path, digest: str) -> None:
        shutil.copyfile(file, self._folder / (partial := uuid.uuid4().hex))
        (self._folder / partial).replace(self._folder / digest)

    def _download(self, digest: str, file: Path) -> None:
        shutil.copyfile(self._folder / digest, file)


class S3Exchange(Exchange):
    """An exchange in S3. Each machine uses its own AWS credentials; none travel with a task."""

    def __init__(self, address: str) -> None:
        self.address = address

    @contextmanager
    def _bucket(self) -> Iterator["Bucket"]:
        from modelkiln.destinations.s3 import bucket_at

        bucket = bucket_at(self.address.removeprefix("s3://"))
        with bucket.translate_errors():
            yield bucket

    def visibility(self) -> Visibility:
        with self._bucket() as bucket:
            return bucket.visibility()

    def open(self) -> None:
        with self._bucket() as bucket:
            bucket.write(_MARK, b"")

    def remove(self) -> None:
        with suppress(KilnError), self._bucket() as bucket:
            for name in bucket.files():
                bucket.delete(name)

    def _names(self) -> set[str]:
        with self._bucket() as bucket:
            return set(bucket.files())

    def _upload(self, file: Path, digest: str) -> None:
        with self._bucket() as bucket:
            bucket.upload(
                LocalFile(digest, file, file.stat().st_size, digest), digest, lambda _: None
            )

    def _download(self, digest: str, file: Path) -> None:
        with self._bucket() as bucket, file.open("wb") as output:
            output.writelines(bucket.read(digest, 0))


def exchange_at(place: str) -> Exchange:
    place, own = place.strip(), f"modelkiln-{uuid.uuid4().hex}"
    scheme, has_scheme, rest = place.partition("://")
    if not has_scheme:
        return FolderExchange(Path(place).expanduser().absolute() / own)
    if scheme.lower() != "s3":
        raise InputError(f"--exchange takes a folder or s3://bucket/prefix, not {scheme}://")
    return S3Exchange(f"s3://{rest.rstrip('/')}/{own}")
