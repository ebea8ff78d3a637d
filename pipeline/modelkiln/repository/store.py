"""A repository folder. Artifacts enter and leave under a lock, together with their configs."""

import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from modelkiln.repository import transaction
from modelkiln.repository.artifact import Artifact, readable
from modelkiln.repository.consumers import ROOT_CONFIGS, render_configs
from modelkiln.repository.transaction import Change, Move
from modelkiln.repository.versions import making_way, setting_aside, without_twins
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.layout import (
    VERSION_MARK,
    VERSIONS_FOLDER,
    WORK_FOLDER,
    artifact_folders,
    is_artifact,
    kept_versions,
    root_of,
    served_name_at,
)
from modelkiln_serve.model.manifest import MANIFEST_FILE, ArtifactId, Manifest


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self._lock = FileLock(self.root / WORK_FOLDER / "lock")

    @classmethod
    def holding(cls, artifact: Artifact) -> "Repository | None":
        """The repository that an artifact folder lies in, if it does."""
        folder, location = artifact.folder.resolve(), Path(artifact.manifest.location)
        if folder.parts[-len(location.parts) :] != location.parts:
            return None
        root = folder.parents[len(location.parts) - 1]
        marks = (WORK_FOLDER, *ROOT_CONFIGS)
        return cls(root) if any((root / mark).exists() for mark in marks) else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Reentrant. Finishes what a killed process had committed."""
        (self.root / WORK_FOLDER).mkdir(parents=True, exist_ok=True)
        with self._lock:
            transaction.finish(self.root)
            yield

    def recover(self) -> None:
        """Writes only if a commit was cut short, so that a read-only repository can be read."""
        if transaction.is_unfinished(self.root):
            with self.locked():
                pass

    def artifact_folders(self) -> list[Path]:
        self.recover()
        return artifact_folders(self.root)

    def artifacts(self) -> list[Artifact]:
        """Without those whose manifest is damaged."""
        return list(readable(self.artifact_folders()))

    def locations(self) -> list[str]:
        """Of its artifacts, and of those of which only kept versions are left."""
        current = (folder.relative_to(self.root) for folder in self.artifact_folders())
        area, patterns = self.root / VERSIONS_FOLDER, ("*/*", "*/*/*")
        kept = (f for at in patterns for f in area.glob(f"{at}/{VERSION_MARK}*"))
        return sorted(
            {p.as_posix() for p in (*current, *(f.parent.relative_to(area) for f in kept))}
        )

    def locate(self, name: str) -> str:
        """Takes `name:variant`, or a plain name with one variant. Reads no manifest."""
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
        """An empty folder on the repository's file system, gone afterwards."""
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

    def add(self, *staged: Artifact) -> list[Artifact]:
        """Moves in sealed artifacts from `staging`. What they replace is kept as they ask."""
        manifests = [artifact.manifest for artifact in staged]
        with self.locked():
            self._check_places({manifest.location for manifest in manifests})
            changes: dict[str, Change] = {}
            for artifact in staged:
                changes |= making_way(self.root, artifact.manifest, artifact.recipe.keep)
                changes[artifact.manifest.location] = artifact.folder
            transaction.commit(self.root, changes | self._configs_with(*manifests))
        return [Artifact(self.root / manifest.location, manifest) for manifest in manifests]

    def restore(self, kept: Artifact) -> Artifact:
        """A kept version and the current one change places, in one commit with the configs."""
        location = kept.manifest.location
        with self.locked():
            self._check_places([location])
            if not is_artifact(self.root / location):
                with suppress(FileNotFoundError):
                    (self.root / location).rmdir()
            changes = setting_aside(self.root, location)
            changes[location] = Move(kept.folder.relative_to(self.root).as_posix())
            transaction.commit(self.root, changes | self._configs_with(kept.manifest))
        return Artifact(self.root / location, kept.manifest)

    def remove(self, location: str, *, only_versions: bool = False) -> None:
        with self.locked():
            kept = kept_versions(self.root, location)
            changes: dict[str, Change] = {f.relative_to(self.root).as_posix(): None for f in kept}
            if not only_versions:
                changes |= render_configs(self.root, self._served(without=[location]))
                changes[location] = None
            transaction.commit(self.root, changes)
            for top in (self.root, self.root / VERSIONS_FOLDER):
                for folder in (Path(location), *Path(location).parents[:-1]):
                    with suppress(OSError):
                        (top / folder).rmdir()

    def rewrite(self, artifact: Artifact, files: Mapping[str, Change]) -> None:
        """Changes files of an artifact that is here, whose new manifest is `artifact`'s."""
        changes = {f"{artifact.manifest.location}/{name}": change for name, change in files.items()}
        with self.locked():
            changes |= without_twins(self.root, artifact.manifest)
            transaction.commit(self.root, changes | self._configs_with(artifact.manifest))

    def write_configs(self, *, afresh: bool = False) -> list[str]:
        """The files written. With `afresh`, a config that cannot be merged is set aside."""
        with self.locked():
            configs = render_configs(self.root, self._served(without=()), afresh=afresh)
            transaction.commit(self.root, configs)
        return list(configs)

    def _configs_with(self, *manifests: Manifest) -> dict[str, bytes]:
        others = self._served(without={manifest.location for manifest in manifests})
        return render_configs(self.root, others + [m for m in manifests if m.verified])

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
    """The system drops a killed process's lock, so a free lock marks its leftovers."""
    for folder in area.iterdir():
        with suppress(Timeout, OSError):
            with FileLock(folder / "lock", timeout=0):
                pass
            shutil.rmtree(folder, ignore_errors=True)


def find_artifact_folders(path: Path) -> list[Path]:
    """The artifact at `path`, or all in the repository at `path`, damaged ones too."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    path = path.absolute()
    # A download of a Hub repo has our files without their manifest, and is no damaged artifact.
    if (path / MANIFEST_FILE).is_file() or (is_artifact(path) and root_of(path)):
        return [path]
    # The folder of one name, such as models/acme/bot.
    of_one_name = [file.parent for file in sorted(path.glob(f"*/{MANIFEST_FILE}"))]
    return Repository(path).artifact_folders() or of_one_name
