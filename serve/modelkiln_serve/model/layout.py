"""Finds a repository's artifacts, and the earlier versions of each."""

import os
from pathlib import Path

from modelkiln_serve.model.manifest import MANIFEST_FILE, REFERENCE_FILE

WORK_FOLDER = ".modelkiln"
VERSIONS_FOLDER = f"{WORK_FOLDER}/versions"
VERSION_MARK = "@"
"""The prefix of a kept version's folder. No name or variant can start with it."""

# An artifact that has lost its manifest must not pass for another tool's model.
_MARKS = (MANIFEST_FILE, REFERENCE_FILE)


def is_artifact(folder: Path) -> bool:
    # Unlike Path.is_file, this does not raise on a folder that cannot be entered.
    return any(os.path.isfile(folder / mark) for mark in _MARKS)  # noqa: PTH113


def artifact_folders(root: Path) -> list[Path]:
    """Lists the artifact folders of a repository, including damaged ones."""
    files = (file for at in ("*/*", "*/*/*") for m in _MARKS for file in root.glob(f"{at}/{m}"))
    places = sorted({file.parent.relative_to(root) for file in files})
    return [root / p for p in places if not any(name.startswith(".") for name in p.parts)]


def served_name_at(location: str) -> str:
    return ":".join(location.rsplit("/", 1))


def root_of(folder: Path) -> Path | None:
    """Returns the repository that an artifact's folder lies in, judging by folders alone."""
    return next((up for up in folder.absolute().parents[1:3] if (up / WORK_FOLDER).is_dir()), None)


def version_number(folder: Path) -> int:
    return int(folder.name.removeprefix(VERSION_MARK))


def versions_folder(root: Path, location: str) -> Path:
    return root / VERSIONS_FOLDER / location


def waiting_folder(root: Path, location: str) -> Path:
    """Returns the folder where an unproven version waits, so that the proven one stays served."""
    return versions_folder(root, location) / f"{VERSION_MARK}waiting"


def kept_versions(root: Path, location: str) -> list[Path]:
    """Lists a variant's earlier versions, with the one that was replaced last in front."""
    folders = versions_folder(root, location).glob(f"{VERSION_MARK}*")
    return sorted((f for f in folders if f.name[1:].isdecimal()), key=version_number, reverse=True)
