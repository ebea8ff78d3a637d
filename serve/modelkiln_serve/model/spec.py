"""Defines `ModelSpec`, which the catalog makes and an engine loads."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from modelkiln_serve.model.digest import model_files
from modelkiln_serve.model.settings import Format, Serving, Task


class ModelSpec(BaseModel):
    """One model as the server runs it, whatever file it was configured in."""

    model_config = ConfigDict(frozen=True)

    names: list[str]
    """Every name that clients may send; the first is the one used in logs and metrics."""
    format: Format
    path: Path
    """The GGUF file (the first part of a split one), or the IR folder."""
    device: str
    serving: Serving
    task: Task = "chat"
    """`chat` and `completion` are served alike: the template decides whether it can chat."""
    projector: Path | None = None
    """A vision GGUF's projector file."""
    digest: str | None = None
    """The digest that its files must have. Unset: the one they have when first loaded."""
    artifact: Path | None = None
    """Its folder, if modelkiln made it."""
    listed: list[str] | None = None
    """The model files in its manifest."""
    proven: bool = False
    repeatable: bool = False
    """Each request runs alone, with no drafts and from an empty cache."""
    shares_cache: bool = False
    """Whether clients trust one another, and so may reuse any start of one another's prompts."""
    memory_bytes: int = 0
    """What it takes of its device's memory once it is loaded."""
    host_bytes: int = 0
    """What it takes of the host's memory besides, if its device has memory of its own."""
    device_bytes: int | None = None
    """All of its device's memory, if that is not the host's."""

    @property
    def files(self) -> list[Path]:
        return model_files(self.path, self.projector, self.listed)
