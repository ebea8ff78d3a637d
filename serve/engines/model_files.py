"""Recognises a GGUF file or an IR folder made by any tool, and reads what sizing needs from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from serve.documents import read_json, read_optional_json
from serve.errors import InputError
from serve.gguf_header import gguf_parts, read_gguf
from serve.settings import Format
from serve.shape import ModelShape, shape_from_config, shape_from_gguf

IR_FILE = "openvino_model.xml"
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_GGUF_SAMPLING_KEYS = ("temp", "top_p", "top_k", "min_p", "penalty_repeat")


@dataclass(frozen=True)
class ModelFacts:
    shape: ModelShape
    weight_bytes: int
    """The size of the weight files."""
    stored_bytes: int
    """The same without a GGUF's header, which holds the vocabulary."""
    sampling: dict[str, float]


def recognise(path: Path) -> tuple[Format, Path] | None:
    """The format of the model at `path`, and the path that its engine opens."""
    if path.is_file() and path.suffix.lower() == ".gguf":
        return "gguf", gguf_parts(path)[0]
    if path.name == IR_FILE:
        return "openvino", path.parent
    if any(path.glob("openvino_*")):
        return "openvino", path
    files = (file for file in path.glob("*.gguf") if not file.name.startswith("mmproj"))
    models = sorted({gguf_parts(file)[0] for file in files})
    if len(models) > 1:
        raise InputError(f"{path} holds {len(models)} GGUF models; name one, such as {models[0]}")
    return ("gguf", models[0]) if models else None


def engine_path(folder: Path, entrypoint: str) -> Path:
    return folder if entrypoint.endswith(".xml") else folder / entrypoint


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    values = {key: generation_config.get(key) for key in _SAMPLING_KEYS}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def read_facts(format: Format, path: Path) -> ModelFacts:
    if format == "openvino":
        weights = (path / IR_FILE).with_suffix(".bin")
        if not weights.is_file():
            raise InputError(f"{weights} is missing")
        return ModelFacts(
            shape_from_config(read_json(path / "config.json")),
            weights.stat().st_size,
            weights.stat().st_size,
            sampling_defaults(read_optional_json(path / "generation_config.json")),
        )
    header = read_gguf(path)
    values = (header.metadata.get(f"general.sampling.{key}") for key in _GGUF_SAMPLING_KEYS)
    return ModelFacts(
        shape_from_gguf(header),
        sum(part.stat().st_size for part in gguf_parts(path)),
        sum(tensor.size for tensor in header.tensors),
        sampling_defaults(dict(zip(_SAMPLING_KEYS, values, strict=True))),
    )
