"""Adds artifacts to a repository and removes them, under a lock and together with their configs."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from modelkiln.repository import transaction
from modelkiln.repository.artifact import Artifact, readable
from modelkiln.repository.consumers import ROOT_CONFIGS, render_configs
from modelkiln.repository.keeping import Keep, keep_file, read_keep
from modelkiln.repository.replacing import Deleted
from modelkiln.repository.transaction import Change
from modelkiln.repository.versions import Placed, Versions
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.layout import (
    VERSION_MARK,
    VERSIONS_FOLDER,
    WORK_FOLDER,
    artifact_folders,
    is_artifact,
    root_of,
    served_name_at,
    waiting_folder,
)
from modelkiln_serve.model.manifest import MANIFEST_FILE, ArtifactId, Manifest


class Repository:
    """A folder of artifacts, with their kept versions and the configs that serve them."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._lock = FileLock(self.root / WORK_FOLDER / "lock")

    @classmethod
    def holding(cls, artifact: Artifact) -> "Repository | None":
        """Finds the repository in which an artifact is the current or the waiting version."""
        folder, location = artifact.folder.resolve(), artifact.manifest.location
        for place in (waiting_folder(Path(), location), Path(location)):
            if folder.parts[-len(place.parts) :] == place.parts:
                root = folder.parents[len(place.parts) - 1]
                marks = (WORK_FOLDER, *ROOT_CONFIGS)
                return cls(root) if any((root / mark).exists() for mark in marks) else None
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the repository's reentrant lock, after finishing any commit of a killed process."""
        (self.root / WORK_FOLDER).mkdir(parents=True, exist_ok=True)
        with self._lock:
            transaction.finish(self.root)
            yield

    def recover(self) -> None:
        """Finishes a commit that was cut short, if there is one.

        Otherwise it writes nothing, so that a read-only repository can be read.
        """
        if transaction.is_unfinished(self.root):
            with suppress(OSError), self.locked():
                pass

    def artifact_folders(self) -> list[Path]:
        self.recover()
        return artifact_folders(self.root)

    def artifacts(self) -> list[Artifact]:
        """Opens its artifacts, and skips those whose manifest is damaged."""
        return list(readable(self.artifact_folders()))

    def locations(self) -> list[str]:
        """Lists the locations of its artifacts, including those that have only kept versions."""
        current = (folder.relative_to(self.root) for folder in self.artifact_folders())
        area, patterns = self.root / VERSIONS_FOLDER, ("*/*", "*/*/*")
        kept = (f for at in patterns for f in area.glob(f"{at}/{VERSION_MARK}*") if f.is_dir())
        return sorted(
            {p.as_posix() for p in (*current, *(f.parent.relative_to(area) for f in kept))}
        )

    def locate(self, name: str) -> str:
        """Returns the location of `name:variant`, or of a plain name with one variant.

        It reads no manifest.
        """
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a repository")
        places = {served_name_at(location): location for location in self.locations()}
        matches = [
            served for served in places if name.strip() in (served, served.rpartition(":")[0])
        ]
        if len(matches) != 1:
            problem = (
                "has several variants; name one of" if matches else "is not here; the names are"
            )
            raise InputError(f"{name} {problem}: {', '.join(matches or places) or 'none'}")
        return places[matches[0]]

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields an empty folder on the repository's file system, and deletes it afterwards."""
        area = self.root / WORK_FOLDER / "staging"
        with self.locked():
            area.mkdir(exist_ok=True)
            _remove_abandoned(area)
            folder = Path(tempfile.mkdtemp(dir=area))
            in_use = FileLock(folder / "lock")
            in_use.acquire()
        try:
            (folder / "work").mkdir()
            yield folder / "work"
        finally:
            in_use.release()
            shutil.rmtree(folder, ignore_errors=True)

    def check_names_are_free(self, coming: Sequence[ArtifactId]) -> None:
        """Raises if `add` would refuse such artifacts, so that no work is wasted on them."""
        locations = {artifact.location for artifact in coming}
        self._check_places(locations)
        render_configs(self.root, self._served(without=locations), coming)

    def check_changeable(self, artifact: ArtifactId) -> None:
        """Raises if the file system would not let a new version take this artifact's place."""
        places = self.root / artifact.location, keep_file(self.root, artifact.location)
        transaction.require_changeable(self.root, map(self._path, places))

    def versions(self, location: str) -> Versions:
        return Versions(self.root, location)

    def add(self, *exported: Artifact) -> list[Placed]:
        """Moves in sealed artifacts from `staging` that the repository's owner has exported."""
        return self._enter(exported, Keep.after_export)

    def receive(self, *arrived: Artifact, restore_cards: bool = False) -> list[Placed]:
        """Moves in artifacts from `staging` that were made elsewhere."""
        return self._enter(arrived, Keep.after_receiving, restore_cards)

    def promote(self, waiting: Artifact) -> Placed:
        """Makes a waiting artifact, which has now been proven, the current one."""
        return self._enter([waiting], lambda keep, _: keep)[0]

    def _enter(
        self,
        coming: Sequence[Artifact],
        settle: Callable[[Keep, int | None], Keep],
        restore_cards: bool = False,
    ) -> list[Placed]:
        with self.locked():
            self._check_places({artifact.manifest.location for artifact in coming})
            changes: dict[str, Change] = {}
            placed = []
            for artifact in coming:
                versions = self.versions(location := artifact.manifest.location)
                keep = settle(read_keep(self.root, location), artifact.recipe.keep)
                placed.append(versions.add(artifact, keep, restore_card=restore_cards))
                changes |= versions.changes
            transaction.commit(self.root, changes | self._configs_with(*placed))
        return placed

    def restore(self, kept: Artifact) -> Placed:
        """Swaps a kept version with the current one, in one commit with the configs."""
        location = kept.manifest.location
        with self.locked():
            self._check_places([location])
            versions = self.versions(location)
            placed = versions.restore(kept)
            transaction.commit(self.root, versions.changes | self._configs_with(placed))
        return placed

    def set_keep(self, location: str, count: int) -> list[Deleted]:
        """Records the owner's `keep` for a variant, and deletes the versions beyond it."""
        with self.locked():
            versions = self.versions(location)
            deleted = versions.trim(Keep(count=count, by_owner=True))
            self._commit_deletions(versions.changes)
        return deleted

    def remove(self, location: str, folders: Sequence[Path]) -> list[Deleted]:
        """Deletes these versions of a variant. With the last of them, its `keep` goes too."""
        with self.locked():
            versions = self.versions(location)
            deleted = [Deleted.of(self.root, folder) for folder in folders]
            changes: dict[str, Change] = {}
            if versions.current in folders or not is_artifact(versions.current):
                changes |= render_configs(self.root, self._served(without=[location]))
            changes |= dict.fromkeys(map(self._path, folders))
            if set(versions.folders()) <= set(folders):
                changes[self._path(keep_file(self.root, location))] = None
            self._commit_deletions(changes)
            for top in (self.root, self.root / VERSIONS_FOLDER):
                for folder in (Path(location), *Path(location).parents[:-1]):
                    with suppress(OSError):
                        (top / folder).rmdir()
        return deleted

    def _commit_deletions(self, changes: Mapping[str, Change]) -> None:
        """Commits; on a disk with no room even for the plan, it deletes the folders first."""
        try:
            transaction.commit(self.root, changes)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            for path, change in changes.items():
                if change is None and (self.root / path).is_dir():
                    transaction.delete_folder(self.root / path)
            if left := {p: c for p, c in changes.items() if c or (self.root / p).exists()}:
                transaction.commit(self.root, left)

    def rewrite(self, artifact: Artifact, files: Mapping[str, Change]) -> None:
        """Changes a stored artifact's files and the configs. `artifact` has the new manifest."""
        here = Artifact(self.root / self._path(artifact.folder.resolve()), artifact.manifest)
        changes = {self._path(here.folder / name): change for name, change in files.items()}
        with self.locked():
            transaction.commit(self.root, changes | self._configs_with(here))

    def write_configs(self, *, afresh: bool = False) -> list[str]:
        """Writes the root configs, and returns their names.

        With `afresh`, a config that cannot be merged is set aside.
        """
        with self.locked():
            configs = render_configs(self.root, self._served(without=()), afresh=afresh)
            transaction.commit(self.root, configs)
        return list(configs)

    def _path(self, place: Path) -> str:
        return place.relative_to(self.root).as_posix()

    def _configs_with(self, *changed: Artifact) -> dict[str, bytes]:
        current = [a.manifest for a in changed if a.folder == self.root / a.manifest.location]
        others = self._served(without={manifest.location for manifest in current})
        return render_configs(self.root, others + [m for m in current if m.verified])

    def _served(self, without: Collection[str]) -> list[Manifest]:
        left_out = {self.root / location for location in without}
        artifacts = readable(f for f in self.artifact_folders() if f not in left_out)
        # A copy that someone made under another folder name is not served.
        placed = (a.manifest for a in artifacts if a.folder == self.root / a.manifest.location)
        return [manifest for manifest in placed if manifest.verified]

    def _check_places(self, locations: Collection[str]) -> None:
        for location in locations:
            for parent in Path(location).parents[:-1]:
                above = self.root / parent
                if parent.as_posix() in locations or is_artifact(above) or above.is_file():
                    raise InputError(f"{location} would lie inside {parent}; choose another name")
            folder = self.root / location
            if (folder.is_file() or any(folder.glob("*"))) and not is_artifact(folder):
                raise InputError(
                    f"{folder} exists and is not an artifact; move it away, or choose another "
                    "name or variant"
                )


def _remove_abandoned(area: Path) -> None:
    """Deletes the staging folders of killed processes, whose locks the system has released."""
    for folder in area.iterdir():
        with suppress(Timeout, OSError):
            with FileLock(folder / "lock", timeout=0):
                pass
            shutil.rmtree(folder, ignore_errors=True)


def find_artifact_folders(path: Path) -> list[Path]:
    """Returns the artifact at `path`, or all in the repository there, including damaged ones."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    path = path.absolute()
    # A plain download of a Hub repo has some of our files but no manifest. Outside a repository,
    # that does not count as a damaged artifact.
    if (path / MANIFEST_FILE).is_file() or (is_artifact(path) and root_of(path)):
        return [path]
    # `path` may also be the folder of one name, such as models/acme/bot.
    of_one_name = [file.parent for file in sorted(path.glob(f"*/{MANIFEST_FILE}"))]
    return Repository(path).artifact_folders() or of_one_name
