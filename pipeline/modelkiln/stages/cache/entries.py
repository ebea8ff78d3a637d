"""Cache entries: folders `kind/key`, each with a list of digests that is checked on every use.

An intact entry that has to be made again may still have readers. So it stays, and the new one
becomes the next generation, such as `key@2`.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from modelkiln.common.digests import file_digests

LIST_FILE = ".digests"
PARTIAL = ".partial"
_GENERATION = "@"


def cache_dir() -> Path:
    return Path(os.environ.get("MODELKILN_CACHE") or user_cache_path("modelkiln")).absolute()


def lock_of(entry: Path) -> FileLock:
    return FileLock(entry.with_name(f"{_key_in(entry)}.lock"))


def _key_in(entry: Path) -> str:
    return entry.name.removesuffix(PARTIAL).partition(_GENERATION)[0]


def _generation(entry: Path) -> int:
    number = entry.name.partition(_GENERATION)[2]
    return int(number) if number.isdecimal() else 1


def _newest_of(entry: Path) -> Path:
    """Returns the newest generation of an entry, which is the only one that is used."""
    later = entry.parent.glob(f"{_key_in(entry)}{_GENERATION}*")
    return max(later, key=_generation, default=entry)


def superseded(entries: list[Path]) -> set[Path]:
    newest = {(e.parent, _key_in(e)): e for e in sorted(entries, key=_generation)}
    return {e for e in entries if _generation(e) < _generation(newest[e.parent, _key_in(e)])}


def _checksum(entry: Path, listed: bytes) -> bytes:
    """Hashes the digest list with the entry's name, to detect a cut list or a renamed entry."""
    return hashlib.sha256(entry.name.encode() + listed).hexdigest().encode()


def listed_digests(entry: Path) -> dict[str, str]:
    """Reads an entry's digest list. Raises OSError or ValueError if it is gone or damaged."""
    checksum, _, listed = (entry / LIST_FILE).read_bytes().partition(b"\n")
    if checksum != _checksum(entry, listed):
        raise ValueError(f"{entry / LIST_FILE} is damaged")
    return dict(json.loads(listed))


def _validate_and_touch(entry: Path, made_after: float) -> bool:
    """Tells whether an entry is intact and new enough, and if so sets its mtime to mark the use."""
    try:
        if (entry / LIST_FILE).stat().st_mtime < made_after:
            return False
        digests = listed_digests(entry)
        if file_digests(entry, digests) != digests:
            return False
    except (OSError, ValueError):
        return False
    os.utime(entry)
    return True


def find_entry(kind: str, key: str, made_after: float = 0) -> Path | None:
    """Returns an entry's folder if it is intact and was not made before `made_after`."""
    entry = _newest_of(cache_dir() / kind / key)
    if not entry.is_dir():
        return None
    with lock_of(entry):
        return entry if _validate_and_touch(entry, made_after) else None


def cached_folder(
    kind: str, key: str, fill: Callable[[Path], object], made_after: float = 0
) -> Path:
    """Returns an entry's folder, first making it with `fill` unless a usable one exists.

    An entry made before `made_after` is not usable. A new one appears by a single rename.
    """
    entry = cache_dir() / kind / key
    entry.parent.mkdir(parents=True, exist_ok=True)
    with lock_of(entry):
        if _validate_and_touch(entry := _newest_of(entry), made_after):
            return entry
        if made_after and entry.exists():
            entry = entry.with_name(f"{key}{_GENERATION}{_generation(entry) + 1}")
        partial = entry.with_name(key + PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            fill(partial)
            listed = json.dumps(file_digests(partial)).encode()
            (partial / LIST_FILE).write_bytes(_checksum(entry, listed) + b"\n" + listed)
            shutil.rmtree(entry, ignore_errors=True)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry


def cached_file(name: str, key: str, write: Callable[[Path], object]) -> Path:
    """Returns a cached file, made by `write` if needed. The entry's kind is the stem of `name`."""
    return cached_folder(Path(name).stem, key, lambda f: write(f / name)) / name
