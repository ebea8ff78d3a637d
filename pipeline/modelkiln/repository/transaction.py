"""Several renames that happen together, even when the process is killed between two of them.

Everything new is first moved into one hidden folder. Writing the plan is the commit: without
it nothing has changed, and with it whoever comes next finishes the renames.
"""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from modelkiln_serve.common.errors import GateError

PENDING_FOLDER = ".modelkiln-commit"
_PLAN = "plan.json"


class Move(NamedTuple):
    """A folder that is below the root already. It stays where it is until the commit."""

    source: str


Change = Path | Move | bytes | None
"""A file or folder to move in, bytes to write, or None to delete."""


def commit(root: Path, changes: Mapping[str, Change]) -> None:
    """Applies `changes`, keyed by path below `root`, in their order."""
    finish(root)
    pending = root / PENDING_FOLDER
    pending.mkdir()
    try:
        for number, (path, change) in enumerate(changes.items()):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(change, bytes):
                write_durably(pending / f"new{number}", change)
            elif isinstance(change, Path):
                change.rename(pending / f"new{number}")
        plan = [
            [path, change is None, *(change if isinstance(change, Move) else ())]
            for path, change in changes.items()
        ]
        write_durably(pending / "draft", json.dumps(plan).encode())
        (pending / "draft").rename(pending / _PLAN)
    finally:
        finish(root)


def is_unfinished(root: Path) -> bool:
    return (root / PENDING_FOLDER / _PLAN).is_file()


def finish(root: Path) -> None:
    """Completes a committed transaction, and drops one that never got as far."""
    pending = root / PENDING_FOLDER
    if is_unfinished(root):
        for number, (target, delete, source) in enumerate(_read_plan(root)):
            new = source or pending / f"new{number}"
            if source and target.exists():
                continue  # It was moved before the kill, and its old place may hold another.
            if target.exists() and (delete or new.is_dir()):
                target.rename(pending / f"old{number}")
            if new.exists():
                new.replace(target)
        (pending / _PLAN).unlink()
    shutil.rmtree(pending, ignore_errors=True)


def _read_plan(root: Path) -> list[tuple[Path, bool, Path | None]]:
    file = root / PENDING_FOLDER / _PLAN
    try:
        plan = [
            (root / path, bool(delete), root / source[0] if source else None)
            for path, delete, *source in json.loads(file.read_bytes())
        ]
    except (ValueError, TypeError) as error:
        raise GateError(f"{file} is damaged; delete {file.parent} and export again") from error
    paths = (path for target, _, source in plan for path in (target, source) if path)
    if any(not path.parent.resolve().is_relative_to(root.resolve()) for path in paths):
        raise GateError(f"{file} names a path outside {root}; delete {file.parent}")
    return plan


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
