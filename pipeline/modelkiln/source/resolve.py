"""Opens a source as a clean folder that holds only what the converters should see.

Converters guess from whatever lies beside the weights, so they never get the user's own folder.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.common.digests import folder_sha256
from modelkiln.common.wording import truncated_list
from modelkiln.recipe.model import Recipe
from modelkiln.source import small_files, weight_files
from modelkiln.source.adapter import ADAPTER_CONFIG, Adapter
from modelkiln.source.licence import read_terms, write_clean_card
from modelkiln.source.locate import find_origin
from modelkiln.source.normalise import Normalised, normalise
from modelkiln.source.origin import Origin
from modelkiln.source.saved_settings import unserved_settings
from modelkiln.source.tensor_names import new_name
from modelkiln.source.weight_files import SourceError, StoredTensor
from modelkiln.stages.run import Run
from modelkiln.stages.transformers_versions import module_paths
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import SourceTerms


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
    """Whether the converters get a merged, unpickled or normalised copy of the weights."""
    tensors: list[StoredTensor] | None
    """The stored tensors, or None if they cannot be known before the weights are fetched."""
    settings_fingerprint: str
    """A digest of all its files except the weights."""
    notices: list[str]
    normalised: Normalised
    terms: SourceTerms

    @property
    def runs_own_code(self) -> bool:
        return self.trust_remote_code and "auto_map" in self.config

    @property
    def paths(self) -> list[Path]:
        """The folders that a job needs on its module path to load this model."""
        return module_paths(self.normalised.transformers)


def _refuse_without_config(origin: Origin) -> None:
    files, label = origin.files, origin.label
    if "config.json" not in files:
        converted = any(name.endswith((".gguf", "openvino_model.xml")) for name in files)
        hint = "it is already converted; " if converted else ""
        raise InputError(f"{label} has no config.json: {hint}give a transformers checkpoint")


def _choose_weight_files(origin: Origin) -> tuple[list[str], list[str]]:
    """Returns the weight files that transformers would load, and a notice of any left out."""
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
    origin: Origin, adapter: Adapter | None, folder: Path, recipe: Recipe, run: Run
) -> Source:
    _refuse_without_config(origin)
    trusted, (names, notices) = recipe.source.trust_remote_code, _choose_weight_files(origin)
    for files in (origin, adapter.origin) if adapter else (origin,):
        small_files.copy_small_files(files, folder, trusted)
    if template := recipe.template_text():
        small_files.override_template(folder, template)
    if recipe.stop_tokens:
        small_files.override_stop_tokens(folder, recipe.stop_tokens)
    stored = None if names[0].endswith(".bin") else origin.headers(names)
    done = normalise(folder, origin.label, stored, recipe.source, run)
    if adapter:
        adapter.adapt_config(folder / "config.json")
    terms = read_terms(origin, adapter.origin if adapter else None)
    write_clean_card(folder, terms, origin.model_id)
    tensors = None
    if stored and not adapter and not done.dequantized:
        tensors = [replace(t, name=n) for t in stored if (n := new_name(t.name, done.text_only))]
    rewritten = bool(adapter or done.dequantized) or names[0].endswith(".bin") or tensors != stored
    notices += unserved_settings(folder) + _adapter_notices(origin, adapter)
    config, digest = read_json(folder / "config.json"), folder_sha256(folder)
    return Source(
        origin,
        adapter,
        folder,
        trusted,
        config,
        names,
        rewritten,
        tensors,
        digest,
        notices,
        done,
        terms,
    )


def _adapter_notices(origin: Origin, adapter: Adapter | None) -> list[str]:
    if not adapter or ADAPTER_CONFIG not in origin.files:
        return []
    if adapter.origin is origin:
        return [
            "an adapter lies beside the weights, and is merged into them, as transformers applies "
            f"it; if they hold it already, remove {ADAPTER_CONFIG}"
        ]
    return ["the adapter that lies beside the weights is left out, since source.adapter is set"]


@contextmanager
def open_source(recipe: Recipe, run: Run) -> Iterator[Source]:
    options = recipe.source
    with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
        with run.step(f"Reading {options.model}"):
            origin = find_origin(options.model, options.revision, run.progress)
            adapter = Adapter(find_origin(options.adapter, None)) if options.adapter else None
            if not adapter and ADAPTER_CONFIG in origin.files:
                adapter = Adapter(origin)
                origin = origin if weight_files.find_index(origin.files) else adapter.find_base()
            # llama.cpp's converter takes metadata from the folder's name.
            folder = Path(temporary) / origin.default_name.rpartition("/")[2]
            folder.mkdir()
            source = _with_small_files(origin, adapter, folder, recipe, run)
        yield source
