"""Makes several renames atomic, even if the process is killed between two of them.

Everything new is first moved into one hidden folder. Writing the plan is the commit: without it
nothing has changed, and with it whoever comes next finishes the renames. If the system refuses one
of them, those before it are undone.
"""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from modelkiln_serve.common.errors import MachineError

PENDING_FOLDER = ".modelkiln-commit"
_ABANDONED = f"{PENDING_FOLDER}-abandoned-"
_PLAN = "plan.json"


class Move(NamedTuple):
    """A change that moves a folder already below the root. It stays put until the commit."""

    source: str


Change = Path | Move | bytes | None
"""A file or folder to move in, bytes to write, or None to delete."""


def commit(root: Path, changes: Mapping[str, Change]) -> None:
    """Applies all of `changes`, keyed by path below `root`, in their order; or none of them."""
    finish(root)
    moved = [change.source for change in changes.values() if isinstance(change, Move)]
    require_changeable(root, [*changes, *moved])
    steps: list[tuple[str, Change]] = []
    for path, change in changes.items():
        if isinstance(change, Move) and path not in moved and (root / path).exists():
            steps.append((f"{PENDING_FOLDER}/replaced{len(steps)}", Move(path)))
        steps.append((path, change))
    pending = root / PENDING_FOLDER
    pending.mkdir()
    try:
        for number, (path, change) in enumerate(steps):
            if change is not None:
                (root / path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(change, bytes):
                write_durably(pending / f"new{number}", change)
            elif isinstance(change, Path):
                change.rename(pending / f"new{number}")
        plan = [
            [path, change is None, *(change if isinstance(change, Move) else ())]
            for path, change in steps
        ]
        write_durably(pending / "draft", json.dumps(plan).encode())
        (pending / "draft").rename(pending / _PLAN)
    finally:
        failure = finish(root)
    if failure:
        raise MachineError(failure)


def require_changeable(root: Path, paths: Iterable[str]) -> None:
    """Raises unless a rename can put something at each of these paths, or take it away."""
    for place in (root / path for path in paths) if root.is_dir() else ():
        if obstacle := _obstacle(root, place):
            raise MachineError(f"cannot change {place}: {obstacle}. Nothing was changed")


def _obstacle(root: Path, place: Path) -> str | None:
    parent = next(folder for folder in place.parents if os.path.lexists(folder))
    if not parent.resolve().is_relative_to(root.resolve()):
        return f"{parent} links out of the repository; move it back, or link the whole repository"
    if place.is_symlink() and place.is_dir() and not place.readlink().is_absolute():
        return "it is a relative link, which a move would break; put the folder itself there"
    # Moving a folder rewrites its `..` entry, so it must be writable too.
    for folder in [parent, place] if place.is_dir() and not place.is_symlink() else [parent]:
        if not os.access(folder, os.W_OK | os.X_OK):
            return f"{folder} is write-protected; make it writable"
        if folder.stat().st_dev != root.stat().st_dev:
            return f"{folder} is on another file system than the repository; give it one of its own"
    return None


def is_unfinished(root: Path) -> bool:
    return os.path.isfile(root / PENDING_FOLDER / _PLAN)  # noqa: PTH113 (False if unreadable)


def abandoned(root: Path) -> list[Path]:
    """Lists what is left of commits that could be neither finished nor undone."""
    return sorted(root.glob(f"{_ABANDONED}*"))


class _Step(NamedTuple):
    """One rename of a plan. Both `apply` and `undo` are safe to repeat after a kill."""

    target: Path
    new: Path
    old: Path
    deletes: bool
    is_move: bool

    def apply(self) -> None:
        if self.is_move:
            # If the target exists, the move was done before a kill, and its source path may now
            # hold another folder.
            if not self.target.exists():
                self.new.rename(self.target)
        elif self.deletes:
            with suppress(FileNotFoundError):
                self.target.rename(self.old)
        elif self.new.exists():
            if self.target.exists():
                self._save_old()
            self.new.replace(self.target)

    def _save_old(self) -> None:
        # A hard link leaves the file in its place, so that a running server never finds it missing.
        with suppress(OSError):  # Some file systems have no links.
            if self.new.is_file():
                os.link(self.target, self.old, follow_symlinks=False)
        if not os.path.lexists(self.old):
            self.target.rename(self.old)

    def undo(self) -> None:
        if not self.deletes and self.target.exists() and not self.new.exists():
            self.target.rename(self.new)
        if os.path.lexists(self.old) and not self.target.exists():
            self.old.rename(self.target)


def finish(root: Path) -> str | None:
    """Completes or undoes a committed transaction, and discards an uncommitted one.

    Returns the cause if it could not be completed. Either way, it no longer blocks the next one.
    """
    pending, failure = root / PENDING_FOLDER, None
    if is_unfinished(root):
        try:
            failure = _apply_or_undo(_read_plan(root))
        except (OSError, ValueError, TypeError) as error:
            return f"cannot change {root}: {error}; see what is left in {_abandon(pending)}"
        (pending / _PLAN).unlink()
    if pending.exists():
        delete_folder(pending)
    if pending.exists():
        _abandon(pending)
    return failure


def _apply_or_undo(steps: list[_Step]) -> str | None:
    for count, step in enumerate(steps, 1):
        try:
            step.apply()
        except OSError as error:
            for done in reversed(steps[:count]):
                done.undo()
            place = step.new if step.is_move else step.target
            return f"cannot change {place}: {error.strerror}. Nothing was changed"
    return None


def _abandon(pending: Path) -> Path:
    return pending.rename(pending.with_name(_ABANDONED + uuid.uuid4().hex[:8]))


def _read_plan(root: Path) -> list[_Step]:
    pending, steps = root / PENDING_FOLDER, []
    for number, (path, deletes, *source) in enumerate(json.loads((pending / _PLAN).read_bytes())):
        new = root / source[0] if source else pending / f"new{number}"
        step = _Step(root / path, new, pending / f"old{number}", bool(deletes), bool(source))
        if not all(p.parent.resolve().is_relative_to(root.resolve()) for p in (step.target, new)):
            raise ValueError(f"{_PLAN} names a path outside it")
        steps.append(step)
    return steps


def delete_folder(folder: Path) -> None:
    """Deletes as much of a folder as this user can, write-protected subfolders included."""
    if folder.is_symlink():
        return folder.unlink()
    for inner, _, _ in os.walk(folder):
        with suppress(OSError):
            Path(inner).chmod(stat.S_IRWXU)
    return shutil.rmtree(folder, ignore_errors=True)


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
