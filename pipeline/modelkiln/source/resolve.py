"""A source as a clean folder that holds only what the converters should see.

Converters guess from whatever lies beside the weights, so they never get the user's own folder.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.common.digests import folder_sha256
from modelkiln.common.wording import truncated_list
from modelkiln.recipe.model import Recipe
from modelkiln.source import small_files, weight_files
from modelkiln.source.adapter import Adapter, is_only_an_adapter
from modelkiln.source.locate import find_origin
from modelkiln.source.origin import Origin
from modelkiln.source.weight_files import SourceError, StoredTensor
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import InputError


@dataclass(frozen=True)
class Source:
    """A model's config and tokenizer. `fetch.py` adds the weights."""

    origin: Origin
    adapter: Adapter | None
    folder: Path
    trust_remote_code: bool
    config: dict[str, Any]
    weight_files: list[str]
    is_rewritten: bool
    """Whether the converters get a merged or unpickled copy of the weights."""
    tensors: list[StoredTensor] | None
    """None if their headers cannot be read before the download."""
    settings_fingerprint: str
    """Changes with any file but the weights."""
    notices: list[str]


def _read_config(origin: Origin) -> dict[str, Any]:
    files, label = origin.files, origin.label
    if "config.json" not in files:
        converted = any(name.endswith((".gguf", "openvino_model.xml")) for name in files)
        hint = "it is already converted; " if converted else ""
        raise InputError(f"{label} has no config.json: {hint}give a transformers checkpoint")
    config = read_json(origin.fetch(["config.json"])[0])
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = isinstance(quantization, dict) and quantization.get("quant_method")
        raise SourceError(
            f"{label} is already quantized ({method or 'quantization_config'}); "
            "quantizing twice compounds the loss, so export the full-precision checkpoint"
        )
    return config


def _choose_weight_files(origin: Origin) -> tuple[list[str], list[str]]:
    """The files, and a notice of any that are left out."""
    files = origin.files
    index = weight_files.find_index(files)
    if not index:
        shards = [name for name in files if name.endswith(".safetensors")]
        found = f"; found {truncated_list(shards)} without its index" if shards else ""
        raise SourceError(
            f"{origin.label} has no {weight_files.SAFETENSORS}, {weight_files.PICKLE} or "
            f"index of shards{found}; download or save it again"
        )
    used = [index]
    if index.endswith(weight_files.INDEX_SUFFIX):
        document = read_json(origin.fetch([index])[0], small_files.MAX_SMALL_FILE_BYTES)
        used = weight_files.shards_of(document, index, files) or used
    stray = weight_files.unreferenced_weights(files, used)
    notice = f"ignored weight files that {index} does not use: {truncated_list(stray)}"
    return used, [notice] if stray else []


def _with_small_files(
    origin: Origin, adapter: Adapter | None, folder: Path, recipe: Recipe
) -> Source:
    trusted, config = recipe.source.trust_remote_code, _read_config(origin)
    names, notices = _choose_weight_files(origin)
    for files in (origin, adapter.origin) if adapter else (origin,):
        small_files.copy_small_files(files, folder, trusted)
    if adapter and (rows := adapter.embedding_rows()):
        small_files.update_json(folder / "config.json", vocab_size=rows)
    if template := recipe.template_text():
        small_files.override_template(folder, template)
    if recipe.stop_tokens:
        small_files.override_stop_tokens(folder, recipe.stop_tokens)
    rewritten, digest = bool(adapter) or names[0].endswith(".bin"), folder_sha256(folder)
    tensors = None if rewritten else origin.headers(names)
    return Source(
        origin, adapter, folder, trusted, config, names, rewritten, tensors, digest, notices
    )


@contextmanager
def open_source(recipe: Recipe, run: Run) -> Iterator[Source]:
    options = recipe.source
    with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
        with run.step(f"Reading {options.model}"):
            origin = find_origin(options.model, options.revision)
            adapter = Adapter(find_origin(options.adapter, None)) if options.adapter else None
            if not adapter and is_only_an_adapter(origin):
                adapter = Adapter(origin)
                origin = adapter.find_base()
            # llama.cpp's converter takes metadata from the folder's name.
            folder = Path(temporary) / origin.default_name.rpartition("/")[2]
            folder.mkdir()
            source = _with_small_files(origin, adapter, folder, recipe)
        yield source
