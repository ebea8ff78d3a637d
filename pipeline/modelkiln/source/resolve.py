"""A source as a clean folder that holds only what the converters should see.

Converters guess from whatever lies beside the weights, so they never get the user's own folder.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelkiln.common.digests import folder_sha256
from modelkiln.common.wording import truncated_list
from modelkiln.recipe.model import Recipe
from modelkiln.source import jobs, small_files, weight_files
from modelkiln.source.adapter import Adapter, is_only_an_adapter
from modelkiln.source.locate import find_origin
from modelkiln.source.origin import Origin
from modelkiln.source.weight_files import SourceError, StoredTensor
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_json, read_optional_json
from modelkiln_serve.common.errors import InputError

_INDEX = weight_files.SAFETENSORS + weight_files.INDEX_SUFFIX


class Source:
    """Has the config and tokenizer from the start, and the weights after `fetch_weights`."""

    def __init__(
        self, origin: Origin, adapter: Adapter | None, folder: Path, recipe: Recipe
    ) -> None:
        self.origin, self.adapter, self.folder = origin, adapter, folder
        self.trust_remote_code = recipe.source.trust_remote_code
        self.notices: list[str] = []
        self.config = self._read_config()
        self.weight_files = self._choose_weight_files()
        for files in (origin, adapter.origin) if adapter else (origin,):
            small_files.copy_small_files(files, folder, self.trust_remote_code)
        if adapter and (rows := adapter.embedding_rows()):
            small_files.update_json(folder / "config.json", vocab_size=rows)
        if template := recipe.template_text():
            small_files.override_template(folder, template)
        if recipe.stop_tokens:
            small_files.override_stop_tokens(folder, recipe.stop_tokens)
        self.settings_fingerprint = folder_sha256(folder)
        """Changes with any file but the weights."""
        self.is_rewritten = bool(adapter) or self.weight_files[0].endswith(".bin")
        """Whether the converters get a merged or unpickled copy of the weights."""
        self.tensors: list[StoredTensor] | None = (
            None if self.is_rewritten else origin.headers(self.weight_files)
        )
        """None until the weights are here, if their headers cannot be read before."""
        self.fingerprint = ""
        """Changes with any file. Known after `fetch_weights`."""

    @property
    def identity(self) -> object:
        """All that a converter can learn of it, for a stage's key."""
        return self.fingerprint, self.folder.name, self.trust_remote_code

    @property
    def generation_config(self) -> dict[str, Any]:
        return read_optional_json(self.folder / "generation_config.json")

    def fetch_weights(self, run: Run) -> None:
        """With an adapter, the config changes too: merging can untie the head."""
        with run.progress.stage(f"Fetching the weights of {self.origin.label}") as advance:
            paths = self.origin.fetch(self.weight_files, advance)
            if self.weight_files[0].endswith(".bin"):
                paths = [self._unpickled(path, run) for path in paths]
        if self.adapter:
            base = Path(tempfile.mkdtemp(dir=self.folder.parent))
            small_files.copy_small_files(self.origin, base, self.trust_remote_code)
            _link_weights(paths, base)
            merged = self.adapter.merged_into(
                base, folder_sha256(base), self.trust_remote_code, run
            )
            tied = read_json(merged / "config.json").get("tie_word_embeddings", True)
            small_files.update_json(self.folder / "config.json", tie_word_embeddings=tied)
            self.settings_fingerprint = folder_sha256(self.folder)
            paths = sorted(merged.glob("*.safetensors"))
        self.tensors = _link_weights(paths, self.folder)
        self.fingerprint = folder_sha256(self.folder)

    def _unpickled(self, path: Path, run: Run) -> Path:
        weight_files.refuse_lfs_pointer(path)

        def convert(folder: Path) -> None:
            job = run.job(jobs.unpickle.to_safetensors, f"reading {path.name}")
            job(path, folder / weight_files.SAFETENSORS, self.trust_remote_code)

        inputs = path, self.trust_remote_code
        return run.stage("unpickled", inputs, convert) / weight_files.SAFETENSORS

    def _read_config(self) -> dict[str, Any]:
        files, label = self.origin.files, self.origin.label
        if "config.json" not in files:
            converted = any(name.endswith((".gguf", "openvino_model.xml")) for name in files)
            hint = "it is already converted; " if converted else ""
            raise InputError(f"{label} has no config.json: {hint}give a transformers checkpoint")
        config = read_json(self.origin.fetch(["config.json"])[0])
        if quantization := config.get("quantization_config") or config.get("quantization"):
            method = isinstance(quantization, dict) and quantization.get("quant_method")
            raise SourceError(
                f"{label} is already quantized ({method or 'quantization_config'}); "
                "quantizing twice compounds the loss, so export the full-precision checkpoint"
            )
        return config

    def _choose_weight_files(self) -> list[str]:
        files = self.origin.files
        index = weight_files.find_index(files)
        if not index:
            shards = [name for name in files if name.endswith(".safetensors")]
            found = f"; found {truncated_list(shards)} without its index" if shards else ""
            raise SourceError(
                f"{self.origin.label} has no {weight_files.SAFETENSORS}, {weight_files.PICKLE} or "
                f"index of shards{found}; download or save it again"
            )
        used = [index]
        if index.endswith(weight_files.INDEX_SUFFIX):
            document = read_json(self.origin.fetch([index])[0], small_files.MAX_SMALL_FILE_BYTES)
            used = weight_files.shards_of(document, index, files) or used
        if stray := weight_files.unreferenced_weights(files, used):
            self.notices.append(
                f"ignored weight files that {index} does not use: {truncated_list(stray)}"
            )
        return used


def _link_weights(paths: list[Path], folder: Path) -> list[StoredTensor]:
    """Converters find shards by these names, and by no others."""
    found: list[StoredTensor] = []
    places: dict[str, str] = {}
    for number, path in enumerate(paths, 1):
        shard = f"model-{number:05}-of-{len(paths):05}.safetensors"
        name = shard if len(paths) > 1 else weight_files.SAFETENSORS
        small_files.link(path, folder / name)
        tensors = weight_files.read_safetensors(path)
        found += tensors
        places |= {tensor.name: name for tensor in tensors}
    if len(paths) > 1:
        (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return found


@contextmanager
def open_source(recipe: Recipe, run: Run) -> Iterator[Source]:
    options = recipe.source
    with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
        with run.progress.stage(f"Reading {options.model}"):
            origin = find_origin(options.model, options.revision)
            adapter = Adapter(find_origin(options.adapter, None)) if options.adapter else None
            if not adapter and is_only_an_adapter(origin):
                adapter = Adapter(origin)
                origin = adapter.find_base()
            # llama.cpp's converter takes metadata from the folder's name.
            folder = Path(temporary) / origin.default_name.rpartition("/")[2]
            folder.mkdir()
            source = Source(origin, adapter, folder, recipe)
        yield source
