"""A repository folder. Artifacts enter and leave under a lock, together with their configs."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from modelkiln.repository import transaction
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers import ROOT_CONFIGS, render_configs
from modelkiln.repository.transaction import Change
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import MANIFEST_FILE, ArtifactId, Manifest

WORK_FOLDER = ".modelkiln"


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
        found = (*self.root.glob(f"*/*/{MANIFEST_FILE}"), *self.root.glob(f"*/*/*/{MANIFEST_FILE}"))
        places = sorted(file.parent.relative_to(self.root) for file in found)
        return [self.root / p for p in places if not any(n.startswith(".") for n in p.parts)]

    def artifacts(self) -> list[Artifact]:
        return [Artifact.open(folder) for folder in self.artifact_folders()]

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

    def check_name_is_free(self, coming: ArtifactId) -> None:
        """Raises if `add` would refuse such an artifact, so that no work is wasted on it."""
        self._check_place(coming.location)
        render_configs(self.root, self._served(without=coming.location), [coming])

    def add(self, staged: Artifact) -> Artifact:
        """Moves in a sealed artifact from `staging`, in place of any with its name and variant."""
        manifest, folder = staged.manifest, self.root / staged.manifest.location
        with self.locked():
            self._check_place(staged.manifest.location)
            changes: dict[str, Change] = {staged.manifest.location: staged.folder}
            transaction.commit(self.root, changes | self._configs_with(staged))
        return Artifact(folder, manifest)

    def remove(self, folder: Path) -> None:
        location = folder.relative_to(self.root).as_posix()
        with self.locked():
            configs = render_configs(self.root, self._served(without=location))
            transaction.commit(self.root, {**configs, location: None})
            for parent in Path(location).parents[:-1]:
                with suppress(OSError):
                    (self.root / parent).rmdir()

    def rewrite(self, artifact: Artifact, files: Mapping[str, Change]) -> None:
        """Changes files of an artifact that is here, whose new manifest is `artifact`'s."""
        changes = {f"{artifact.manifest.location}/{name}": change for name, change in files.items()}
        with self.locked():
            transaction.commit(self.root, changes | self._configs_with(artifact))

    def _configs_with(self, artifact: Artifact) -> dict[str, bytes]:
        own = [artifact.manifest] if artifact.manifest.verified else []
        return render_configs(self.root, self._served(without=artifact.manifest.location) + own)

    def _served(self, without: str) -> list[Manifest]:
        folders = [f for f in self.artifact_folders() if f != self.root / without]
        artifacts = map(Artifact.open, folders)
        # A copy that someone made under another folder name is not served.
        placed = (a.manifest for a in artifacts if a.folder == self.root / a.manifest.location)
        return [manifest for manifest in placed if manifest.verified]

    def _check_place(self, location: str) -> None:
        folder = self.root / location
        for parent in Path(location).parents[:-1]:
            if (self.root / parent / MANIFEST_FILE).exists() or (self.root / parent).is_file():
                raise InputError(f"{location} would lie inside {parent}; choose another name")
        occupied = folder.is_file() or any(folder.glob("*"))
        if occupied and not (folder / MANIFEST_FILE).is_file():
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


def find_artifacts(path: Path) -> list[Artifact]:
    """The artifact at `path`, or all in the repository at `path`."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if (path / MANIFEST_FILE).is_file():
        return [Artifact.open(path.absolute())]
    if artifacts := Repository(path).artifacts():
        return artifacts
    # The folder of one name, such as models/acme/bot.
    return [Artifact.open(f.parent.absolute()) for f in sorted(path.glob(f"*/{MANIFEST_FILE}"))]
