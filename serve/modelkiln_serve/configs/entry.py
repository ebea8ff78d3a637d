"""Defines what every config's reader returns for a model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from modelkiln_serve.model.settings import Format, KvCache, Pooling
from modelkiln_serve.model.split import Split


@dataclass(frozen=True)
class ConfigEntry:
    """One model as a serving config lists it."""

    names: list[str]
    format: Format
    path: Path
    """The GGUF file or the IR folder."""
    device: str | None = None
    limits: dict[str, int] = field(default_factory=dict)
    """The `ServeOptions` keys that the config sets; `context` is per request."""
    fault: str | None = None
    """Why a server would not answer under these names."""
    projector: Path | None = None
    pooling: Pooling | None = None
    kv_cache: KvCache | None = None
    split: Split | None = None
    """How it divides a GGUF between the GPU and the CPU, if it names a GPU."""


def pooling_named(word: str) -> Pooling | None:
    known: tuple[Pooling, ...] = get_args(Pooling)
    return next((pooling for pooling in known if pooling == word.lower()), None)
