"""The cache folder: toolchains and reference results. Anything in it can be deleted."""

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
