"""What every serving config says about a model."""

from dataclasses import dataclass, field
from pathlib import Path

from serve.settings import Format


@dataclass(frozen=True)
class ConfigEntry:
    names: list[str]
    format: Format
    path: Path
    """The GGUF file or the IR folder."""
    device: str | None = None
    limits: dict[str, int] = field(default_factory=dict)
    """The `ServeOptions` keys that the config sets; `context` is per request."""
    fault: str | None = None
    """Why a server would not answer completions under these names."""
