"""Fetches a source's weights, and refuses them unless they are what its config implies."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from modelkiln.common.digests import folder_sha256
from modelkiln.source import jobs, small_files, weight_files
from modelkiln.source.describe import get_model_info
from modelkiln.source.headers import check_headers
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.source.weight_files import StoredTensor
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_json

_INDEX = weight_files.SAFETENSORS + weight_files.INDEX_SUFFIX


@dataclass(frozen=True)
class Checkpoint(Source):
    """A source whose folder holds its weights too."""

    tensors: list[StoredTensor]
    info: ModelInfo
    fingerprint: str
    """Changes with any file."""

    @property
    def identity(self) -> object:
        """All that a converter can see of it, for a stage's key."""
        return self.fingerprint, self.folder.name, self.trust_remote_code


def fetch_source(source: Source, run: Run) -> Checkpoint:
    folder, trusted = source.folder, source.trust_remote_code
    with run.step(f"Fetching the weights of {source.origin.label}") as advance:
        paths = source.origin.fetch(source.weight_files, advance)
        if source.weight_files[0].endswith(".bin"):
            paths = [_unpickled(path, trusted, run) for path in paths]
    if source.adapter:
        base = Path(tempfile.mkdtemp(dir=folder.parent))
        small_files.copy_small_files(source.origin, base, trusted)
        _link_weights(paths, base)
        merged = source.adapter.merged_into(base, folder_sha256(base), trusted, run)
        # Merging can untie the head, and so change what the config implies.
        tied = read_json(merged / "config.json").get("tie_word_embeddings", True)
        small_files.update_json(folder / "config.json", tie_word_embeddings=tied)
        source = replace(source, settings_fingerprint=folder_sha256(folder))
        paths = sorted(merged.glob("*.safetensors"))
    tensors, info = _link_weights(paths, folder), get_model_info(source, run)
    source = replace(source, tensors=tensors, notices=source.notices + check_headers(tensors, info))
    return Checkpoint(**vars(source), info=info, fingerprint=folder_sha256(folder))


def _unpickled(path: Path, trusted: bool, run: Run) -> Path:
    weight_files.refuse_lfs_pointer(path)

    def convert(folder: Path) -> None:
        job = run.job(jobs.unpickle.to_safetensors, f"reading {path.name}")
        job(path, folder / weight_files.SAFETENSORS, trusted)

    return run.stage("unpickled", (path, trusted), convert).folder / weight_files.SAFETENSORS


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
