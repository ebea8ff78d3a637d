"""Lists the cache's entries, and removes those that are old and not in use."""

import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from modelkiln.stages.cache.entries import LIST_FILE, PARTIAL, cache_dir, lock_of, superseded
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.common.sizes import parse_size

LIMIT_SETTING = "MODELKILN_CACHE_SIZE"
TOOLCHAINS = ("llama-cpp-source", "llama-cpp-converter", "transformers")
RUNS = "runs"

_DEFAULT_LIMIT = "20GB"
_STARTED = ".started"
_RUN_LOCK = ".lock"


@dataclass(frozen=True)
class Entry:
    folder: Path
    size: int
    used: float

    @property
    def kind(self) -> str:
        return self.folder.parent.name


def size_limit() -> int:
    try:
        return cast(int, parse_size(os.environ.get(LIMIT_SETTING) or _DEFAULT_LIMIT))
    except ValueError as error:
        raise InputError(f"{LIMIT_SETTING}: {error}") from error


@contextmanager
def in_use_by(run_folder: Path) -> Iterator[float]:
    """Marks a run as live for the length of the block, and yields its start time.

    No entry that is used after that time is pruned before the block ends.
    """
    with FileLock(run_folder / _RUN_LOCK):
        (run_folder / _STARTED).touch()
        yield (run_folder / _STARTED).stat().st_mtime


def _oldest_live_run() -> float:
    starts = [math.inf]
    for started in (cache_dir() / RUNS).glob(f"*/{_STARTED}"):
        with suppress(OSError):
            try:
                with FileLock(started.with_name(_RUN_LOCK), timeout=0):
                    continue
            except Timeout:
                starts.append(started.stat().st_mtime)
    return min(starts)


def _size(folder: Path) -> int:
    return sum(Path(d, name).lstat().st_size for d, _, names in os.walk(folder) for name in names)


def list_entries(toolchains: bool = True) -> list[Entry]:
    """Lists the cache's entries, least recently used first.

    Only folders with one of our marker files count, since the cache folder may hold other things.
    """
    root, entries = cache_dir(), []
    folders = {mark.parent for mark in root.glob(f"*/*/{LIST_FILE}")}
    folders |= {mark.parent for mark in root.glob(f"{RUNS}/*/{_STARTED}")}
    folders |= {f for f in root.glob(f"*/*{PARTIAL}") if Path(lock_of(f).lock_file).exists()}
    for folder in folders:
        if toolchains or folder.parent.name not in TOOLCHAINS:
            with suppress(OSError):  # Another process removed it meanwhile.
                entries.append(Entry(folder, _size(folder), folder.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.used)


def results() -> list[Entry]:
    """Lists the stage results, which can be made again and so may be pruned automatically."""
    return [entry for entry in list_entries(toolchains=False) if entry.kind != RUNS]


def prune(
    entries: list[Entry], keep_bytes: float = 0, unused_days: float = math.inf, strict: bool = False
) -> list[Entry]:
    """Removes the oldest entries until the rest fit in `keep_bytes`, and returns those removed.

    Superseded entries, and those unused for `unused_days`, go too. Entries in use are skipped. With
    `strict`, failing to remove any other is an error.
    """
    total, removed = sum(entry.size for entry in entries), []
    stale, live = time.time() - unused_days * 86400, _oldest_live_run()
    outdated = superseded([entry.folder for entry in entries])
    for entry in entries:
        is_due = total > keep_bytes or entry.used < stale or entry.folder in outdated
        try:
            if is_due and _remove(entry, live):
                total -= entry.size
                removed.append(entry)
        except OSError as error:
            if strict:
                raise MachineError(
                    f"cannot remove {entry.folder}: {error.strerror}; check the cache's permissions"
                ) from error
    return removed


def _remove(entry: Entry, live: float) -> bool:
    folder = entry.folder
    lock = FileLock(folder / _RUN_LOCK) if entry.kind == RUNS else lock_of(folder)
    with suppress(Timeout, FileNotFoundError), lock.acquire(timeout=0):
        if folder.stat().st_mtime < live:
            shutil.rmtree(folder)
            return True
    return False


def forget_runs(folders: list[Path]) -> None:
    """Removes the folders of finished runs. A live run's stays, even if it is among the oldest."""
    for folder in folders:
        if (folder / _STARTED).exists():
            with suppress(OSError):
                _remove(Entry(folder, 0, 0), math.inf)


def make_room(size: int) -> None:
    """Prunes the oldest results if the cache's disk has fewer than `size` bytes free."""
    if (lacking := size - shutil.disk_usage(cache_dir()).free) > 0:
        entries = results()
        prune(entries, sum(entry.size for entry in entries) - lacking)


@contextmanager
def trimmed_afterwards() -> Iterator[None]:
    limit = size_limit()
    try:
        yield
    finally:
        prune(results(), limit)
