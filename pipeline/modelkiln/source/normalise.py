"""Normalises a checkpoint, as a trainer or publisher saved it, to what the converters expect.

It edits the clean copy of the small files, and plans the changes to the weights, which `fetch.py`
then makes. It reports each thing that it changes.
"""

import json
import shutil
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modelkiln.common.digests import folder_sha256
from modelkiln.recipe.keys import SourceOptions
from modelkiln.source import jobs, quantized
from modelkiln.source.saved_settings import correct_settings
from modelkiln.source.small_files import write_json
from modelkiln.source.tensor_names import wrapper_in
from modelkiln.source.weight_files import SourceError, StoredTensor
from modelkiln.stages.cache import installed
from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run
from modelkiln.stages.transformers_versions import (
    MENDED_IN_NEWEST,
    NEWEST,
    module_paths,
    source_versions,
)
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.task import OTHER_SENSES

_CHANGES = ".changes"


@dataclass
class Normalised:
    """Records what normalising has changed, and what it leaves for `fetch.py` to do."""

    transformers: str
    """The version of transformers that runs the source."""
    is_pinned: bool
    """Whether the recipe chose that version."""
    text_only: bool
    changes: list[str]
    dequantized: str | None = None
    """The kind of quantization that is undone."""
    quantization: dict[str, Any] = field(default_factory=dict)
    whole_config: dict[str, Any] = field(default_factory=dict)
    """The config before `text_only` takes the decoder out."""


def wrapper_changes(tensors: list[StoredTensor] | None) -> list[str]:
    wrappers = {wrapper_in(tensor.name) for tensor in tensors or ()}
    return [
        f"{name!r} is taken out of the tensors' names" for name in sorted(filter(None, wrappers))
    ]


def _mtp_changes(tensors: list[StoredTensor] | None) -> list[str]:
    # DeepSeek and GLM store the head as one more layer, the only one that has `eh_proj`.
    has_head = any({"mtp", "eh_proj"} & set(tensor.name.split(".")) for tensor in tensors or ())
    return ["its head for multi-token prediction, which only drafts tokens, is left out"] * has_head


def is_known(model_type: str, release: str, run: Run) -> bool:
    """Tells whether that release of transformers knows the model type."""

    def ask() -> bool:
        return run.job(jobs.model_types.knows, "transformers", paths=module_paths(release))(
            model_type
        )

    with blaming_input(SourceError):
        return bool(run.cached_json((model_type, release), ask))


def _pinned(release: str, model_type: str | None, run: Run) -> str:
    """Returns the release that `source.transformers` names, or raises if it cannot be used."""
    if release not in (able := source_versions()):
        raise InputError(f"source.transformers is {release}; choose one of {', '.join(able)}")
    if model_type and not is_known(model_type, release, run):
        raise InputError(f"transformers {release} does not know the model type {model_type!r}")
    return release


def _drop_quantization(
    folder: Path, label: str, tensors: list[StoredTensor] | None, done: Normalised
) -> None:
    config = read_json(folder / "config.json")
    if not (settings := quantized.stated_quantization(config)):
        return
    if quantized.holds_only_floats(tensors):
        done.changes.append("quantization_config is dropped, since the weights are all floats")
    else:
        done.dequantized = quantized.dequantizable_kind(config, tensors, folder, label)
        done.quantization = settings
        done.changes.append(f"its {done.dequantized} weights are dequantized to bfloat16")
    for part in (config, config.get("text_config") or {}):
        for key in quantized.QUANTIZATION_KEYS:
            part.pop(key, None)
    write_json(folder / "config.json", config)


def _repair_files(folder: Path, trusted: bool, done: Normalised, run: Run) -> None:
    def fill(entry: Path) -> None:
        what, paths = "reading the config and tokenizer", module_paths(done.transformers)
        repair = run.job(jobs.repair_files.repair_files, what, paths=paths)
        (entry / _CHANGES).write_text(json.dumps(repair(folder, entry, done.text_only, trusted)))

    inputs = (
        folder_sha256(folder),
        folder.name,
        done.text_only,
        done.transformers,
        trusted,
        installed("transformers", "tokenizers"),
    )
    with blaming_input(SourceError):
        entry = run.stage("repairs", inputs, fill).folder
    shutil.copytree(entry, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    done.changes += json.loads((entry / _CHANGES).read_text())
    for file in folder.glob("*processor_config.json") if done.text_only else ():
        file.unlink()


def normalise(
    folder: Path, label: str, tensors: list[StoredTensor] | None, options: SourceOptions, run: Run
) -> Normalised:
    config = read_json(folder / "config.json")
    own_code = options.trust_remote_code and config.get("auto_map")
    release = version("transformers")
    kind = str(config.get("model_type"))
    if options.transformers:
        release = _pinned(options.transformers, None if own_code else kind, run)
    elif not own_code and (kind in MENDED_IN_NEWEST or not is_known(kind, release, run)):
        release = NEWEST
    text_only = options.text_only and any(map(config.get, OTHER_SENSES))
    done = Normalised(
        release,
        bool(options.transformers),
        text_only,
        correct_settings(folder) + wrapper_changes(tensors) + _mtp_changes(tensors),
    )
    _drop_quantization(folder, label, tensors, done)
    done.whole_config = read_json(folder / "config.json")
    _repair_files(folder, options.trust_remote_code, done, run)
    return done
