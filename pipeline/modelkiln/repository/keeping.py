"""Decides which versions of an artifact may be deleted, and reads the `keep` that governs it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from modelkiln.repository.artifact import Artifact, readable
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.layout import VERSION_MARK, kept_versions, versions_folder

DEFAULT_KEEP = 1


class Keep(BaseModel):
    """How many earlier versions of one variant a repository keeps."""

    count: int = Field(ge=0)
    by_owner: bool = False

    def after_export(self, asked: int | None) -> Self:
        """Returns the `keep` after an export: the number in the owner's recipe, if it has one."""
        return self if asked is None else type(self)(count=asked, by_owner=True)

    def after_receiving(self, asked: int | None) -> Self:
        """Returns the `keep` after a pull or a publish into this repository.

        A publisher's number can raise one that the owner has not set, and never lowers it.
        """
        return self if self.by_owner else type(self)(count=max(self.count, asked or 0))


def keep_file(root: Path, location: str) -> Path:
    return versions_folder(root, location) / f"{VERSION_MARK}keep.json"


def read_keep(root: Path, location: str) -> Keep:
    """Reads a variant's recorded `keep`.

    Without a record, it is the largest of the default, the number of kept versions, and any number
    that their recipes or the current one's ask for.
    """
    with suppress(OSError, ValidationError):
        return Keep.model_validate_json(keep_file(root, location).read_bytes())
    kept = kept_versions(root, location)
    counts = [DEFAULT_KEEP, len(kept)]
    for artifact in readable([root / location, *kept]):
        with suppress(ValidationError):
            counts.append(artifact.recipe.keep or 0)
    return Keep(count=max(counts))


def beyond_keep(history: Sequence[Path], keep: Keep, *, current_is_sound: bool) -> list[Path]:
    """Picks the versions that may be deleted from `history`, which has the newest first.

    A version goes once `keep` newer ones are kept. One that is unproven or damaged never counts
    against a sound one, and no sound one goes while the current version could not be served.
    One that is write-protected stays, and so holds up no update.
    """
    if len(history) <= keep.count:
        return []
    beyond, room = [], keep.count if current_is_sound else len(history)
    for newer, folder in enumerate(history):
        if room and is_sound(folder):
            room -= 1
        elif newer >= keep.count and os.access(folder, os.W_OK):
            beyond.append(folder)
    return beyond


def is_sound(folder: Path) -> bool:
    """Tells whether a version is proven, and its engine's files are whole. Reads every byte."""
    try:
        artifact = Artifact.open(folder)
    except GateError:
        return False
    return artifact.manifest.verified and not artifact.damage()
