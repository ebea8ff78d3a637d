"""A source as a clean folder that holds only what the converters should see.

Converters guess from whatever lies beside the weights, so they never get the user's own folder.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.cache import cached_folder
from pipeline.repository.artifact import file_sha256
from pipeline.runs import Run
from pipeline.source import checkpoint
from pipeline.source.checkpoint import SourceError, StoredTensor
from pipeline.source.origin import Origin, find_origin
from pipeline.wording import some
from serve.documents import read_json, read_optional_json, read_text
from serve.errors import InputError

LICENCE_FILE = re.compile(r"(licen[cs]e|notice|use_policy|copying)[\w.-]*", re.IGNORECASE)
_SMALL_FILE = re.compile(
    r"(config|generation_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|tokenizer(_config)?\.json|(vocab|merges)\.txt|[\w.-]+\.(model|tiktoken)|README\.md"
    r"|chat_template\.jinja|additional_chat_templates/\w+\.jinja"
)
_MAX_SMALL_FILE_BYTES = 256 * 2**20


def link(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        destination.symlink_to(source.resolve())
    except OSError:  # Windows keeps links for administrators.
        shutil.copyfile(source, destination)


class Source:
    """Has the config and tokenizer from the start, and the weights after `fetch_weights`."""

    def __init__(self, origin: Origin, folder: Path, trust_remote_code: bool) -> None:
        self.origin = origin
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.notices: list[str] = []
        self._fetch_small_files()
        self.config = self._read_config()
        self.settings_fingerprint = _folder_digest(folder)
        """Changes with any file but the weights."""
        self.weight_files = self._choose_weight_files()
        pickled = self.weight_files[0].endswith(".bin")
        self.tensors: list[StoredTensor] | None = (
            None if pickled else origin.headers(self.weight_files)
        )
        """None until the weights are here, if their headers cannot be read before."""

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any file. Only to be asked after `fetch_weights`."""
        return _folder_digest(self.folder)

    @property
    def generation_config(self) -> dict[str, Any]:
        return read_optional_json(self.folder / "generation_config.json")

    def fetch_weights(self, run: Run) -> None:
        with run.progress.stage(f"Fetching the weights of {self.origin.label}") as advance:
            paths = self.origin.fetch(self.weight_files, advance)
            if self.weight_files[0].endswith(".bin"):
                paths = [self._unpickled(path, run) for path in paths]
        # Converters find shards by these names, and by no others.
        self.tensors = []
        places: dict[str, str] = {}
        for number, path in enumerate(paths, 1):
            shard = f"model-{number:05}-of-{len(paths):05}.safetensors"
            name = shard if len(paths) > 1 else checkpoint.SAFETENSORS
            link(path, self.folder / name)
            tensors = checkpoint.read_safetensors(path)
            self.tensors += tensors
            places |= {tensor.name: name for tensor in tensors}
        if len(paths) > 1:
            index = self.folder / (checkpoint.SAFETENSORS + checkpoint.INDEX_SUFFIX)
            index.write_text(json.dumps({"metadata": {}, "weight_map": places}))

    def _unpickled(self, path: Path, run: Run) -> Path:
        checkpoint.refuse_lfs_pointer(path)

        def convert(folder: Path) -> None:
            arguments = path, folder / checkpoint.SAFETENSORS, self.trust_remote_code
            job = "pipeline.source.unpickle:to_safetensors"
            run.workers.run(job, *arguments, what=f"reading {path.name}")

        key = f"{file_sha256(path)}-{int(self.trust_remote_code)}"
        return cached_folder("unpickled", key, convert) / checkpoint.SAFETENSORS

    def _fetch_small_files(self) -> None:
        files = self.origin.files
        if "adapter_config.json" in files and not checkpoint.find_index(files):
            adapter = read_json(self.origin.fetch(["adapter_config.json"])[0])
            raise SourceError(
                f"{self.origin.label} is only an adapter for "
                f"{adapter.get('base_model_name_or_path')}; merge it into that model first"
            )
        if "config.json" not in files:
            converted = any(name.endswith((".gguf", "openvino_model.xml")) for name in files)
            hint = "it is already converted; " if converted else ""
            raise InputError(
                f"{self.origin.label} has no config.json: {hint}give a transformers checkpoint"
            )
        names = [
            name
            for name in files
            if _SMALL_FILE.fullmatch(name)
            or LICENCE_FILE.fullmatch(name)
            or (self.trust_remote_code and re.fullmatch(r"\w+\.py", name))
        ]
        for name, path in zip(names, self.origin.fetch(names), strict=True):
            checkpoint.refuse_lfs_pointer(path)
            (self.folder / name).parent.mkdir(exist_ok=True)
            if name.endswith((".json", ".jinja")):
                # Libraries choke on a BOM, and a template would copy CRLF into every prompt.
                (self.folder / name).write_bytes(read_text(path, _MAX_SMALL_FILE_BYTES).encode())
            else:
                link(path, self.folder / name)
        self._adopt_processor_template()

    def _adopt_processor_template(self) -> None:
        """Only processors read chat_template.json; tokenizers read the .jinja."""
        legacy, modern = self.folder / "chat_template.json", self.folder / "chat_template.jinja"
        template = read_optional_json(legacy).get("chat_template")
        if isinstance(template, str) and not modern.exists():
            modern.write_bytes(template.encode())
        legacy.unlink(missing_ok=True)

    def _read_config(self) -> dict[str, Any]:
        config = read_json(self.origin.fetch(["config.json"])[0])
        if quantization := config.get("quantization_config") or config.get("quantization"):
            method = isinstance(quantization, dict) and quantization.get("quant_method")
            raise SourceError(
                f"{self.origin.label} is already quantized ({method or 'quantization_config'}); "
                "quantizing twice compounds the loss, so export the full-precision checkpoint"
            )
        return config

    def _choose_weight_files(self) -> list[str]:
        files = self.origin.files
        index = checkpoint.find_index(files)
        if not index:
            shards = [name for name in files if name.endswith(".safetensors")]
            found = f"; found {some(shards)} without its index" if shards else ""
            raise SourceError(
                f"{self.origin.label} has no {checkpoint.SAFETENSORS}, {checkpoint.PICKLE} or "
                f"index of shards{found}; download or save it again"
            )
        used = [index]
        if index.endswith(checkpoint.INDEX_SUFFIX):
            document = read_json(self.origin.fetch([index])[0], _MAX_SMALL_FILE_BYTES)
            used = checkpoint.shards_of(document, index, files) or used
        if stray := checkpoint.unreferenced_weights(files, used):
            self.notices.append(f"ignored weight files that {index} does not use: {some(stray)}")
        return used


def _folder_digest(folder: Path) -> str:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    lines = (f"{file.relative_to(folder).as_posix()} {file_sha256(file)}\n" for file in files)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


@contextmanager
def open_source(
    model: str, revision: str | None, trust_remote_code: bool, run: Run
) -> Iterator[Source]:
    with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
        with run.progress.stage(f"Reading {model}"):
            origin = find_origin(model, revision)
            # llama.cpp's converter takes metadata from the folder's name.
            folder = Path(temporary) / origin.default_name.rpartition("/")[2]
            folder.mkdir()
            source = Source(origin, folder, trust_remote_code)
        yield source
