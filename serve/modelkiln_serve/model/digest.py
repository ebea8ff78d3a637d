"""A model's digest: of the files that an engine reads, so that a new card does not change it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from modelkiln_serve.model.gguf_header import gguf_parts

_SUFFIXES = (".gguf", ".bin", ".xml", ".json", ".jinja")

Stamp = list[tuple[int, int, int]]
"""Each file's inode, size and time. While they stay the same, nothing need be hashed again."""


def is_model_file(path: str) -> bool:
    file = PurePosixPath(path)
    hidden = any(part.startswith(".") for part in file.parts)
    return file.suffix in _SUFFIXES and not hidden and not file.match("modelkiln*.json")


def model_files(path: Path, projector: Path | None) -> list[Path]:
    """`path` is a GGUF file or an IR folder."""
    if not path.is_dir():
        return gguf_parts(path) + ([projector] if projector else [])
    inside = (file for file in sorted(path.rglob("*")) if file.is_file())
    return [file for file in inside if is_model_file(file.relative_to(path).as_posix())]


def combined_digest(file_digests: Iterable[str]) -> str:
    return "sha256:" + hashlib.sha256("".join(sorted(file_digests)).encode()).hexdigest()


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(files: Iterable[Path]) -> Stamp:
    stats = (file.stat() for file in files if file.is_file())
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
