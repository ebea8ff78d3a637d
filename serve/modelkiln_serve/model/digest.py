"""Computes a model's digest from the files that an engine reads, so a new card leaves it alone."""

import hashlib
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from modelkiln_serve.model.gguf_header import gguf_parts
from modelkiln_serve.model.settings import Format

_SUFFIXES = (".gguf", ".bin", ".xml", ".json", ".jinja")
_READ_IF_PRESENT: dict[Format, re.Pattern[str]] = {
    "gguf": re.compile(r"mmproj[^/]*\.gguf"),
    "openvino": re.compile(
        r"openvino_\w+\.(xml|bin)|chat_template\.(jinja|json)|additional_chat_templates/.+\.jinja"
        r"|(\d+_\w+/|generation_|tokenizer_|(video_)?(pre)?processor_|sentence_bert_)?config\.json"
        r"|(tokenizer|special_tokens_map|added_tokens|modules|encoder_steps)\.json"
    ),
}

Stamp = list[tuple[int, int, int]]
"""Each file's inode, size and mtime. While they stay the same, nothing need be hashed again."""


def is_model_file(path: str) -> bool:
    file = PurePosixPath(path)
    hidden = any(part.startswith(".") for part in file.parts)
    return file.suffix in _SUFFIXES and not hidden and not file.match("modelkiln*.json")


def is_read_if_present(path: str, format: Format) -> bool:
    """Tells whether a file that is put beside a model changes what a runtime does with it."""
    return bool(_READ_IF_PRESENT[format].fullmatch(path))


def model_files(
    path: Path, projector: Path | None, listed: Collection[str] | None = None
) -> list[Path]:
    """Lists the files of a GGUF or an IR folder that make up its digest.

    Given a manifest's `listed` paths, it leaves out added files that no runtime reads.
    """
    if not path.is_dir():
        return gguf_parts(path) + ([projector] if projector else [])
    inside = (f.relative_to(path).as_posix() for f in sorted(path.rglob("*")) if f.is_file())
    return [
        path / name
        for name in filter(is_model_file, inside)
        if listed is None or name in listed or is_read_if_present(name, "openvino")
    ]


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
