"""Detects a model's task from the files that transformers and sentence-transformers save."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln_serve.common.documents import read_json, read_json_value, read_optional_json
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.settings import Pooling, Task

MODULES_FILE = "modules.json"
LENGTH_FILE = "sentence_bert_config.json"
OTHER_SENSES = ("vision_config", "audio_config", "thinker_config")


class TaskInfo(NamedTuple):
    """What a task means here, and what other programs call it."""

    routes: tuple[str, ...]
    """The API routes that serve it, with the most suitable first."""
    does: str = "generates text"
    is_encoder: bool = False
    inputs: tuple[str, ...] = ("text",)
    output: str = "text"
    hub_tag: str = "text-generation"
    transformers_class: str = "AutoModelForCausalLM"
    optimum_class: str = "OVModelForCausalLM"
    optimum_task: str = "text-generation-with-past"


TASKS: dict[Task, TaskInfo] = {
    "chat": TaskInfo(("chat/completions", "completions")),
    "completion": TaskInfo(("completions", "chat/completions")),
    "vision": TaskInfo(
        ("chat/completions", "completions"),
        inputs=("text", "image"),
        hub_tag="image-text-to-text",
        transformers_class="AutoModelForImageTextToText",
        optimum_class="OVModelForVisualCausalLM",
        optimum_task="image-text-to-text",
    ),
    "embeddings": TaskInfo(
        ("embeddings",),
        "makes embeddings",
        is_encoder=True,
        output="embedding",
        hub_tag="feature-extraction",
        transformers_class="AutoModel",
        optimum_class="OVModelForFeatureExtraction",
        optimum_task="feature-extraction",
    ),
    "rerank": TaskInfo(
        ("rerank",),
        "reranks documents",
        is_encoder=True,
        output="other",
        hub_tag="text-ranking",
        transformers_class="AutoModelForSequenceClassification",
        optimum_class="OVModelForSequenceClassification",
        optimum_task="text-classification",
    ),
}

_POOLINGS: dict[str, Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
_EMBEDDER = re.compile(r"Transformer( Pooling)?( Dense)*( Normalize)?")
_GENERATES_TEXT = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True)
class TaskConfig:
    """A model's task, with the settings that an encoder's files give."""

    task: Task = "chat"
    """The task. Any text decoder is `chat` here; only its template tells it from `completion`."""
    pooling: Pooling | None = None
    """How token vectors are pooled. None if it pools none, or if its files do not say."""
    normalize: bool = True
    max_input: int | None = None
    """The length that an encoder was tuned for, where that is less than it can hold."""
    has_dense: bool = False

    @property
    def backbone(self) -> Task:
        """Returns the task to convert it as. A reranking decoder is an embedder with a head."""
        return "embeddings" if self.pooling else self.task

    @property
    def is_encoder(self) -> bool:
        return TASKS[self.task].is_encoder


def detect_task(folder: Path) -> TaskConfig:
    """Reads a checkpoint's or an IR's task. Raises InputError for one that cannot be served."""
    config = read_json(folder / "config.json")
    listed = config.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    if architecture.endswith("ForSequenceClassification"):
        labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        if labels != 1:
            raise InputError(
                f"{architecture} with {labels} labels is a classifier, not a reranker, so neither "
                "format can take it"
            )
        return TaskConfig("rerank", max_input=_max_input(folder))
    if (folder / MODULES_FILE).is_file():
        return _sentence_model(folder)
    if config.get("vision_config"):
        return TaskConfig("vision")
    if any(map(config.get, OTHER_SENSES)):
        raise InputError(
            f"{architecture} also hears, and the server takes no audio; set source.text_only to "
            "export its decoder alone"
        )
    if not architecture or architecture.endswith(_GENERATES_TEXT):
        return TaskConfig()
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        return TaskConfig()
    if architecture.endswith("Model"):
        return TaskConfig("embeddings")
    raise InputError(
        f"{architecture} is no text or vision decoder, embedding model or reranker, so neither "
        "format can take it"
    )


def _max_input(folder: Path) -> int | None:
    if isinstance(length := read_optional_json(folder / LENGTH_FILE).get("max_seq_length"), int):
        return length
    # sentence-transformers now saves the limit here. A tokenizer without one states a huge number.
    length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length")
    positions = read_json(folder / "config.json").get("max_position_embeddings") or 0
    return length if isinstance(length, int) and 0 < length < positions else None


def _sentence_model(folder: Path) -> TaskConfig:
    """Reads the task and the pooling from sentence-transformers' list of modules."""
    try:
        modules = read_json_value(folder / MODULES_FILE)
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        paths = dict(zip(kinds, (str(module["path"]) for module in modules), strict=True))
    except (TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{folder / MODULES_FILE} is not a list of modules") from error
    length = _max_input(folder)
    if kinds == ["Transformer", "LogitScore"]:
        return TaskConfig("rerank", "last", False, length, has_dense=True)
    if not _EMBEDDER.fullmatch(" ".join(kind for kind in kinds if kind != "Dropout")):
        raise InputError(
            f"the embedding model's modules are {', '.join(kinds)}, and the server applies only "
            "Pooling, Dense and Normalize, in that order, so its vectors would be wrong"
        )
    pooling = _pooling(read_json(folder / paths.get("Pooling", "1_Pooling") / "config.json"))
    return TaskConfig("embeddings", pooling, "Normalize" in paths, length, "Dense" in paths)


def _pooling(config: dict[str, Any]) -> Pooling:
    flags = (key for key, on in config.items() if on is True and key.startswith("pooling_mode_"))
    modes = [key.split("_", 2)[2].removesuffix("_tokens").removesuffix("_token") for key in flags]
    named = config.get("pooling_mode") or modes or "mean"
    modes = list(map(str, named)) if isinstance(named, list) else [str(named)]
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise InputError(
            f"pooling by {' and '.join(modes)} is not supported; mean, cls and last are"
        )
    return _POOLINGS[modes[0]]
