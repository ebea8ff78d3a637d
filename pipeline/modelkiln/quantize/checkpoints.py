"""Saves and loads the tensors that let an interrupted job resume."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor


def save_checkpoint(path: Path, tensors: dict[str, Tensor]) -> None:
    """Saves tensors atomically, so that the file appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial)
    partial.replace(path)


def load_checkpoint(path: Path) -> dict[str, Tensor]:
    """Loads saved tensors, or returns an empty dict if there is no file."""
    return dict(load_file(path)) if path.is_file() else {}
