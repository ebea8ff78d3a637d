"""The cache folder: toolchains and reference results. Anything in it can be deleted."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def cache_dir() -> Path:
    return Path(os.environ.get("MODELKILN_CACHE") or user_cache_path("modelkiln")).absolute()


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The entry, made by `fill` if it is absent. It appears whole, by one rename, or not at all."""
    entry = cache_dir() / kind / key
    if entry.is_dir():
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(f"{key}.lock")):
        if not entry.is_dir():
            partial = entry.with_name(f"{key}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return entry


def cached_file(name: str, key: str, write: Callable[[Path], object]) -> Path:
    """A one-file entry. One whose bytes have changed since it was written is made again."""

    def digest(file: Path) -> str:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()

    def fill(folder: Path) -> None:
        write(folder / name)
        (folder / digest(folder / name)).touch()

    kind = Path(name).stem
    file = cached_folder(kind, key, fill) / name
    if not file.is_file() or not file.with_name(digest(file)).exists():
        shutil.rmtree(file.parent, ignore_errors=True)
        cached_folder(kind, key, fill)
    return file
