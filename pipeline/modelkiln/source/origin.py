"""Defines where a model's files come from: a folder, or a commit on the Hub."""

import re
from abc import ABC, abstractmethod
from pathlib import Path

from modelkiln.common.progress import Advance
from modelkiln.source.weight_files import StoredTensor, read_safetensors
from modelkiln_serve.model.manifest import Access
from modelkiln_serve.model.names import name_from

_CACHED_SNAPSHOT = re.compile(r"models--(.+)/snapshots/([0-9a-f]{40})$")


class Origin(ABC):
    label: str
    """The name that messages use for it."""
    default_name: str
    model_id: str | None = None
    commit: str | None = None
    access: Access | None = None
    files: list[str]

    @abstractmethod
    def fetch(self, names: list[str], advance: Advance | None = None) -> list[Path]:
        """Returns local paths for these files, downloading them if needed."""

    @abstractmethod
    def headers(self, names: list[str]) -> list[StoredTensor] | None:
        """Lists the tensors of these safetensors files, or gives None if that takes a download."""

    @abstractmethod
    def is_local(self, name: str) -> bool: ...


class FolderOrigin(Origin):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.label = str(folder)
        self.default_name = name_from(self.folder.name)
        if snapshot := _CACHED_SNAPSHOT.search(self.folder.as_posix()):
            self.default_name = self.model_id = snapshot[1].replace("--", "/")
            self.commit, self.access = snapshot[2], "unknown"
        found = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        self.files = sorted(f.relative_to(self.folder).as_posix() for f in found if f.is_file())

    def fetch(self, names: list[str], advance: Advance | None = None) -> list[Path]:
        return [self.folder / name for name in names]

    def headers(self, names: list[str]) -> list[StoredTensor]:
        return [tensor for path in self.fetch(names) for tensor in read_safetensors(path)]

    def is_local(self, name: str) -> bool:
        return True
