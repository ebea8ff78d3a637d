"""The transformers version that optimum-intel needs for an architecture.

Each architecture has its own range and no one version suits them all, so the converter's process
gets an older one first on its path. It is a pure-Python wheel, pinned by its digest.
"""

import zipfile
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from modelkiln.formats.package_index import download_archive
from modelkiln.stages.cache import cached_folder

PINNED = {"5.0.0": "587086f249ce64c817213cf36afdb318d087f790723e9b3d4500b97832afd52d"}


def suitable_version(oldest: str | None, newest: str | None) -> str | None:
    """The installed one if it will do, else the first pinned one that does."""
    return next(
        (
            candidate
            for candidate in (version("transformers"), *PINNED)
            if Version(oldest or "0") <= Version(candidate) <= Version(newest or candidate)
        ),
        None,
    )


def module_paths(wanted: str) -> list[Path]:
    """What goes first on a job's path for it to import that version."""
    if wanted == version("transformers"):
        return []

    def unpack(folder: Path) -> None:
        wheel = folder / f"transformers-{wanted}-py3-none-any.whl"
        download_archive("transformers", wheel.name, PINNED[wanted], wheel)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
        wheel.unlink()

    return [cached_folder("transformers", wanted, unpack)]
