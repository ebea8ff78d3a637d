"""An artifact folder with its manifest: listing its files, and noticing when they change."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from modelkiln.recipe.recorded import RecordedRecipe
from modelkiln.repository import transaction
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import file_sha256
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
    """Hidden files, such as `.DS_Store`, are no part of an artifact."""
    paths = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    visible = (p.as_posix() for p in paths if not any(part.startswith(".") for part in p.parts))
    return sorted(path for path in visible if path not in _UNLISTED)


def describe_files(folder: Path, known: Mapping[str, str] | None = None) -> list[FileEntry]:
    """`known` has the digests of files that need not be read again."""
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
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Self:
        if transaction.is_unfinished(folder):
            transaction.finish(folder)
        return cls(folder, read_manifest(folder))

    def updated(self, **changes: object) -> Self:
        """With these keys of its manifest changed. Nothing is written."""
        return replace(self, manifest=self.manifest.model_copy(update=changes))

    @property
    def recipe(self) -> RecordedRecipe:
        return RecordedRecipe.model_validate(self.manifest.recipe)

    @property
    def model_path(self) -> Path:
        return engine_path(self.folder, self.manifest.entrypoint)

    def changes(self) -> list[str]:
        """How the files differ from the ones that the gates ran on. Reads every byte."""
        manifest, cut = self.manifest, self.manifest.cut_files(self.folder)
        found = list(cut.values())
        for entry in manifest.files:
            if entry.path not in cut and file_sha256(self.folder / entry.path) != entry.sha256:
                found.append(f"{entry.path} has changed since the gates ran (SHA-256 differs)")
        # A runtime reads some files just because they are there, such as a chat template.
        extra = set(content_files(self.folder)) - {entry.path for entry in manifest.files}
        found += [f"{path} is not in the manifest" for path in sorted(extra)]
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


def readable(folders: Iterable[Path]) -> Iterator[Artifact]:
    """Without those whose manifest is damaged."""
    for folder in folders:
        try:
            yield Artifact.open(folder)
        except NewerFormatError:
            raise
        except GateError:
            continue


LICENCE_FILE = re.compile(r"(licen[cs]e|notice|use_policy|copying)[\w.-]*", re.IGNORECASE)
