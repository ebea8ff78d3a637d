"""Recognises a GGUF file or an IR folder made by any tool, and reads what serving it needs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln_serve.common.documents import read_json, read_optional_json
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.encoder_steps import STEPS_KEY, read_steps
from modelkiln_serve.model.gguf_header import GgufHeader, gguf_parts, read_gguf
from modelkiln_serve.model.settings import Format, Pooling
from modelkiln_serve.model.shape import ModelShape, shape_from_config, shape_from_gguf
from modelkiln_serve.model.split import parts_of_gguf
from modelkiln_serve.model.task import TaskConfig, detect_task

IR_FILE = "openvino_model.xml"
LANGUAGE_IR_FILE = "openvino_language_model.xml"
TEXT_EMBEDDINGS_IR = "openvino_text_embeddings_model.xml"
PER_LAYER_IR = "openvino_text_embeddings_per_layer_model.xml"
PROJECTOR_PREFIX = "mmproj"

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_GGUF_SAMPLING_KEYS = ("temp", "top_p", "top_k", "min_p", "penalty_repeat")
_GGUF_POOLINGS: dict[object, Pooling] = {1: "mean", 2: "cls", 3: "last"}
_GGUF_RANK_POOLING = 4


@dataclass(frozen=True)
class ModelFacts:
    """What a model's own files say about it, without a manifest."""

    shape: ModelShape
    weight_bytes: int
    """The size of the weight files."""
    stored_bytes: int
    """The same without a GGUF's header, which holds the vocabulary."""
    sampling: dict[str, float]
    task_config: TaskConfig
    projector: Path | None = None


def _gguf_models(folder: Path) -> list[Path]:
    files = (file for file in folder.glob("*.gguf") if not file.name.startswith(PROJECTOR_PREFIX))
    return sorted({gguf_parts(file)[0] for file in files})


def recognise(path: Path) -> tuple[Format, Path] | None:
    """Returns the format of the model at `path` and the path that its engine opens, or None."""
    if path.is_file() and path.suffix.lower() == ".gguf":
        return "gguf", gguf_parts(path)[0]
    if path.name in (IR_FILE, LANGUAGE_IR_FILE):
        return "openvino", path.parent
    if any(path.glob("openvino_*")):
        return "openvino", path
    if len(models := _gguf_models(path)) > 1:
        raise InputError(f"{path} holds {len(models)} GGUF models; name one, such as {models[0]}")
    return ("gguf", models[0]) if models else None


def engine_path(folder: Path, entrypoint: str) -> Path:
    return folder if entrypoint.endswith(".xml") else folder / entrypoint


def main_ir(folder: Path) -> Path:
    """Returns the graph that decodes. Of a vision model's graphs, that is the language model."""
    is_vision = any(folder.glob("openvino_vision_*")) or (folder / LANGUAGE_IR_FILE).exists()
    return folder / (LANGUAGE_IR_FILE if is_vision else IR_FILE)


def model_irs(folder: Path) -> list[Path]:
    """Lists a folder's model graphs, with the main one first."""
    main = main_ir(folder)
    return [main, *sorted(xml for xml in folder.glob("openvino_*_model.xml") if xml != main)]


def projector_of(model: Path) -> Path | None:
    """Finds a GGUF's projector: one beside it, if the model is alone there or shares its name."""
    alone, stem = len(_gguf_models(model.parent)) == 1, model.stem.rpartition("-")[0]
    beside = sorted(model.parent.glob(f"{PROJECTOR_PREFIX}*.gguf"))
    return next((file for file in beside if alone or (stem and stem in file.name)), None)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    values = {key: generation_config.get(key) for key in _SAMPLING_KEYS}
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def _asks_for_a_wide_cache(xml: Path) -> bool:
    """Tells whether an IR asks for a 16-bit KV cache. Its runtime options are at its end."""
    if not xml.is_file():
        return False
    with xml.open("rb") as file:
        file.seek(max(0, xml.stat().st_size - 16384))
        return bool(re.search(rb'KV_CACHE_PRECISION value="b?f16"', file.read()))


def _ir_facts(folder: Path) -> ModelFacts:
    weights = [xml.with_suffix(".bin") for xml in model_irs(folder)]
    if missing := [file for file in weights if not file.is_file()]:
        raise InputError(f"{missing[0]} is missing")
    task_config, size = detect_task(folder), sum(file.stat().st_size for file in weights)
    shape = shape_from_config(read_json(folder / "config.json"), task_config.task)
    shape.narrow_cache = not _asks_for_a_wide_cache(main_ir(folder))
    sampling = sampling_defaults(read_optional_json(folder / "generation_config.json"))
    return ModelFacts(shape, size, size, sampling, task_config)


def _gguf_task(path: Path, header: GgufHeader, projector: Path | None) -> TaskConfig:
    pooling = header.setting("pooling_type")
    if pooling == _GGUF_RANK_POOLING or any(t.name.startswith("cls.") for t in header.tensors):
        return TaskConfig("rerank")
    if STEPS_KEY in header.metadata and read_steps(path).pair_template:
        return TaskConfig("rerank", "last", False)
    known = _GGUF_POOLINGS.get(pooling) if isinstance(pooling, int) else None
    if known or header.setting("attention.causal") is False:
        return TaskConfig("embeddings", known)
    return TaskConfig("vision" if projector else "chat")


def _gguf_facts(path: Path) -> ModelFacts:
    header, projector = read_gguf(path), projector_of(path)
    task_config = _gguf_task(path, header, projector)
    projector = projector if task_config.task == "vision" else None
    extra = projector.stat().st_size if projector else 0
    values = (header.metadata.get(f"general.sampling.{key}") for key in _GGUF_SAMPLING_KEYS)
    size = sum(part.stat().st_size for part in gguf_parts(path)) + extra
    shape = shape_from_gguf(header, task_config.task)
    shape.parts = parts_of_gguf(header, shape.layers, size, extra)
    return ModelFacts(
        shape,
        size,
        sum(tensor.size for tensor in header.tensors) + extra,
        sampling_defaults(dict(zip(_SAMPLING_KEYS, values, strict=True))),
        task_config,
        projector,
    )


FACT_READERS: dict[Format, Callable[[Path], ModelFacts]] = {
    "openvino": _ir_facts,
    "gguf": _gguf_facts,
}


def read_facts(format: Format, path: Path) -> ModelFacts:
    return FACT_READERS[format](path)
