"""Opens an artifact's folder, lists its files, and tells whether they have changed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from modelkiln.recipe.recorded import RecordedRecipe
from modelkiln.repository import transaction
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import file_sha256, is_model_file, is_read_if_present
from modelkiln_serve.model.files import engine_path
from modelkiln_serve.model.manifest import (
    MANIFEST_FILE,
    FileEntry,
    Manifest,
    NewerFormatError,
    read_manifest,
)

CARD_FILE = "README.md"
SIGNATURE_FILE = "model.sig"
_UNLISTED = (MANIFEST_FILE, SIGNATURE_FILE)


def content_files(folder: Path) -> list[str]:
    """Lists an artifact's files, except its manifest, signature and hidden files like .DS_Store."""
    paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    visible = (p.as_posix() for p in paths if not any(part.startswith(".") for part in p.parts))
    return sorted(path for path in visible if path not in _UNLISTED)


def describe_files(folder: Path, known: Mapping[str, str] | None = None) -> list[FileEntry]:
    """Returns a manifest entry for each file. `known` has digests that need not be computed."""
    return [
        FileEntry(
            path=path,
            size=(folder / path).stat().st_size,
            sha256=(known or {}).get(path) or file_sha256(folder / path),
        )
        for path in content_files(folder)
    ]


@dataclass(frozen=True)
class Artifact:
    """An artifact's folder, with its manifest."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Self:
        if transaction.is_unfinished(folder):
            with suppress(OSError):  # A user who may not write to the folder reads it as it is.
                transaction.finish(folder)
        return cls(folder, read_manifest(folder))

    def updated(self, **changes: object) -> Self:
        """Returns a copy with these keys of its manifest changed. Nothing is written."""
        return replace(self, manifest=self.manifest.model_copy(update=changes))

    @property
    def recipe(self) -> RecordedRecipe:
        return RecordedRecipe.model_validate(self.manifest.recipe)

    @property
    def model_path(self) -> Path:
        return engine_path(self.folder, self.manifest.entrypoint)

    def is_engine_file(self, path: str) -> bool:
        """Tells whether an engine reads the file at `path`, be it listed or added later."""
        if any(entry.path == path for entry in self.manifest.files):
            return is_model_file(path)
        return is_read_if_present(path, self.manifest.format)

    def is_edited(self, path: str) -> bool:
        """Tells whether a listed file is there with other bytes than the manifest's."""
        listed = next((entry for entry in self.manifest.files if entry.path == path), None)
        file = self.folder / path
        return bool(listed and file.is_file() and file_sha256(file) != listed.sha256)

    def added_files(self) -> list[str]:
        return sorted(set(content_files(self.folder)) - {e.path for e in self.manifest.files})

    def own_files(self) -> list[str]:
        """Lists the user's files: an edited card, and what was added that no engine reads."""
        added = [path for path in self.added_files() if not self.is_engine_file(path)]
        return [CARD_FILE, *added] if self.is_edited(CARD_FILE) else added

    def changes(self) -> list[str]:
        """Lists how its files, other than the user's own, differ from those the gates ran on."""
        own = self.own_files()
        return self._differences(lambda path: path not in own)

    def damage(self) -> list[str]:
        """Says how the engine's files differ from those that the gates ran on."""
        return self._differences(self.is_engine_file)

    def _differences(self, counts: Callable[[str], bool]) -> list[str]:
        manifest, cut = self.manifest, self.manifest.cut_files(self.folder)
        found = []
        for path in filter(counts, (entry.path for entry in manifest.files)):
            try:
                if path in cut:
                    found.append(cut[path])
                elif self.is_edited(path):
                    found.append(f"{path} has changed since the gates ran (SHA-256 differs)")
            except OSError as error:
                found.append(f"{path} cannot be read ({error.strerror})")
        found += [f"{path} is not in the manifest" for path in filter(counts, self.added_files())]
        if manifest.gated_digest != manifest.files_digest():
            found.append(f"the gate results in {MANIFEST_FILE} belong to other files than it lists")
        return found

    def require_proven(self) -> None:
        """Raises unless every gate passed, on exactly these bytes."""
        manifest = self.manifest
        if not manifest.verified:
            unmet = [g for g in manifest.gates if g.status in ("failed", "deferred")]
            states = ", ".join(f"{gate.gate} {gate.status}" for gate in unmet) or "no smoke result"
            raise GateError(
                f"{manifest.served_name} is not proven ({states}); run `modelkiln smoke` on it "
                f"on a machine that has the device {manifest.device}"
            )
        if changes := self.changes():
            raise GateError(f"{manifest.served_name}: {'; '.join(changes)}; export it again")
        # Refuse the user's own files: sending them would publish private notes, and leaving them
        # out would be a silent omission.
        if own := self.own_files():
            faults = (
                f"{path} was edited" if path == CARD_FILE else f"{path} is not in the manifest"
                for path in own
            )
            raise GateError(
                f"{manifest.served_name}: {'; '.join(faults)}, and only what the manifest lists "
                f"is signed or sent. Move your files out of {self.folder}, or start their names "
                "with a dot; an export or pull of the same model then writes a missing card again"
            )


def readable(folders: Iterable[Path]) -> Iterator[Artifact]:
    """Opens each folder as an artifact, and skips those whose manifest is damaged."""
    for folder in folders:
        try:
            yield Artifact.open(folder)
        except NewerFormatError:
            raise
        except GateError:
            continue


LICENCE_FILE = re.compile(r"(licen[cs]e|notice|use_policy|copying)[\w.-]*", re.IGNORECASE)
