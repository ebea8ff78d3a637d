"""Where a model's files come from: a folder, or a commit on the Hub."""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pipeline.progress import Advance
from pipeline.source.checkpoint import StoredTensor, read_safetensors
from serve.errors import InputError
from serve.names import name_from

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_CACHED_SNAPSHOT = re.compile(r"models--(.+)/snapshots/([0-9a-f]{40})$")


class Origin(ABC):
    label: str
    """For messages."""
    default_name: str
    model_id: str | None = None
    commit: str | None = None
    files: list[str]

    @abstractmethod
    def fetch(self, names: list[str], advance: Advance | None = None) -> list[Path]:
        """Local paths of these files."""

    @abstractmethod
    def headers(self, names: list[str]) -> list[StoredTensor] | None:
        """The tensors of these safetensors files; None if only a download would tell."""

    @abstractmethod
    def is_local(self, name: str) -> bool: ...


class FolderOrigin(Origin):
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.label = str(folder)
        self.default_name = name_from(self.folder.name)
        if snapshot := _CACHED_SNAPSHOT.search(self.folder.as_posix()):
            self.default_name = self.model_id = snapshot[1].replace("--", "/")
            self.commit = snapshot[2]
        found = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        self.files = sorted(f.relative_to(self.folder).as_posix() for f in found if f.is_file())

    def fetch(self, names: list[str], advance: Advance | None = None) -> list[Path]:
        return [self.folder / name for name in names]

    def headers(self, names: list[str]) -> list[StoredTensor]:
        return [tensor for path in self.fetch(names) for tensor in read_safetensors(path)]

    def is_local(self, name: str) -> bool:
        return True


def parse_hub_reference(text: str) -> tuple[str, str | None]:
    """The model id, and the revision that a URL names."""
    if _HUB_ID.fullmatch(text) and text.partition("/")[0].lower() not in _HUB_HOSTS:
        return text, None
    url = urlsplit(text if "://" in text else f"https://{text}")
    parts = [part for part in url.path.split("/") if part]
    if url.scheme == "hf":
        parts.insert(0, url.netloc)
    elif url.hostname not in _HUB_HOSTS:
        raise InputError(
            f"{text} is not a folder, a recipe file, a Hub id (org/model) or a huggingface.co URL"
        )
    page = next((i for i, part in enumerate(parts) if i and part in ("tree", "blob", "commit")), 2)
    model = "/".join(parts[: min(page, 2)])
    if not _HUB_ID.fullmatch(model) or parts[0] in ("datasets", "spaces"):
        raise InputError(f"{text} is not the address of a model")
    named = len(parts) > page + 1 and parts[page] in ("tree", "blob", "commit")
    return model, unquote(parts[page + 1]) if named else None


def find_origin(model: str, revision: str | None) -> Origin:
    if (folder := Path(model).expanduser()).is_dir():
        if revision:
            raise InputError(f"{model} is a folder, so it has no revision {revision!r}")
        return FolderOrigin(folder)
    from pipeline.source.hub import HubOrigin

    model_id, named = parse_hub_reference(model.rstrip("/"))
    return HubOrigin(model_id, revision or named)
