"""Tells the user which versions gave way to a new one, and how to get them back."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from modelkiln.common.wording import truncated_list
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.figures import date_of
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import short_digest
from modelkiln_serve.model.layout import served_name_at
from modelkiln_serve.model.manifest import Manifest


class _Version(BaseModel):
    place: str
    digest: str | None = None
    """The version's digest, or None if its manifest was damaged."""
    created: datetime | None = None

    @property
    def title(self) -> str:
        if not self.digest or not self.created:
            return f"a damaged version in {self.place}"
        return f"version {short_digest(self.digest)} of {date_of(self.created)} in {self.place}"


class Replaced(_Version):
    """A version that a new one has replaced."""

    restore: str | None
    """The command that brings it back, if the place still has it."""
    damaged: bool = False
    """Whether it is kept but its engine's files differ from the proven ones."""

    @classmethod
    def of(cls, place: str, read: Callable[[], Manifest], restore: str | None) -> Self:
        try:
            old = read()
        except GateError:
            return cls(place=place, restore=None)
        return cls(place=place, digest=old.digest, created=old.created, restore=restore)

    def in_words(self) -> str:
        if not self.digest:
            return f"Replaced {self.title}"
        if self.damaged:
            return f"Replaced {self.title}. It is kept, but is too damaged to roll back to"
        if self.restore:
            return f"Replaced {self.title}. It is kept; to get it back: {self.restore}"
        way_back = "to get it back, export or publish it again"
        return f"Replaced {self.title}. It is not kept there; {way_back}"


class Deleted(_Version):
    """A version that was deleted."""

    keep: int | None = None
    """The `keep` that caused its deletion, or None if the user removed it."""
    own_files: list[str] = []
    """The files that the user had added to it or edited."""

    @classmethod
    def of(cls, root: Path, folder: Path, keep: int | None = None) -> Self:
        """Describes a version that is about to be deleted."""
        deleted = cls(place=str(root), keep=keep)
        with suppress(GateError):
            old = Artifact.open(folder)
            deleted.digest, deleted.created = old.manifest.digest, old.manifest.created
            deleted.own_files = old.own_files()
        return deleted

    def in_words(self) -> str:
        own = f", with your {truncated_list(self.own_files)}" if self.own_files else ""
        why = "" if self.keep is None else f": `keep` is {self.keep}"
        return f"Deleted {self.title}{own}{why}"


def rollback_command(root: Path, location: str, to: int | None = None) -> str:
    number = ["--to", str(to)] if to else []
    return shlex.join(["modelkiln", "rollback", str(root), served_name_at(location), *number])
