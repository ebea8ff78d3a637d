"""Telling the user which version gave way to a new one, and how to get it back."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Self

from pydantic import BaseModel

from modelkiln.repository.figures import date_of
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import short_digest
from modelkiln_serve.model.layout import is_artifact, kept_versions, served_name_at
from modelkiln_serve.model.manifest import Manifest, read_manifest


class Replaced(BaseModel):
    place: str
    digest: str | None = None
    """Unknown if its manifest was damaged."""
    created: datetime | None = None
    restore: str | None
    """The command that brings it back, if the place still has it."""
    freed: int = 0
    """How many older versions went, to stay within `keep`."""

    @classmethod
    def of(cls, place: str, read: Callable[[], Manifest], restore: str | None) -> Self:
        try:
            old = read()
        except GateError:
            return cls(place=place, restore=None)
        return cls(place=place, digest=old.digest, created=old.created, restore=restore)

    def in_words(self) -> str:
        if not self.digest or not self.created:
            return f"Replaced a damaged version in {self.place}"
        old = f"version {short_digest(self.digest)} of {date_of(self.created)} in {self.place}"
        freed = f", and freed {self.freed} older (see `keep`)" if self.freed else ""
        if self.restore:
            return f"Replaced {old}{freed}. It is kept; to get it back: {self.restore}"
        way_back = "to get it back, export or publish it again"
        return f"Replaced {old}{freed}. It is not kept there; {way_back}"


def rollback_command(repository: Repository, location: str) -> str:
    return shlex.join(["modelkiln", "rollback", str(repository.root), served_name_at(location)])


@contextmanager
def noting_replaced(
    repository: Repository, coming: Sequence[Manifest]
) -> Iterator[dict[str, Replaced]]:
    """Locks the repository for the block. After it, the mapping has what gave way, by location."""
    root = repository.root
    replaced: dict[str, Replaced] = {}
    with repository.locked():
        found = {
            new.location: Replaced.of(str(root), partial(read_manifest, root / new.location), None)
            for new in coming
            if is_artifact(root / new.location)
        }
        kept_before = {location: kept_versions(root, location) for location in found}
        yield replaced
        for new in coming:
            if not (old := found.get(new.location)):
                continue
            before, now = set(kept_before[new.location]), set(kept_versions(root, new.location))
            was_kept, old.freed = now - before, len(before - now)
            if was_kept and old.digest:
                old.restore = rollback_command(repository, new.location)
            if was_kept or old.digest != new.digest:
                replaced[new.location] = old
