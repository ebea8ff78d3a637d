"""Fetches a source's weights, and refuses them unless they are what its config implies."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.common.digests import folder_sha256
from modelkiln.source import jobs, small_files, weight_files
from modelkiln.source.describe import get_model_info
from modelkiln.source.headers import check_headers
from modelkiln.source.normalise import wrapper_changes
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.source.spec import SourceSpec, find_compute
from modelkiln.source.weight_files import SourceError, StoredTensor
from modelkiln.stages.cache import installed
from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_json

_INDEX = weight_files.SAFETENSORS + weight_files.INDEX_SUFFIX


@dataclass(frozen=True)
class Checkpoint(Source):
    """A source whose folder holds its weights too."""

    tensors: list[StoredTensor]
    info: ModelInfo
    fingerprint: str
    """A digest of all its files, weights included."""

    @property
    def identity(self) -> object:
        """Everything about it that can affect a converter, for a stage's cache key."""
        release = self.normalised.transformers
        return self.fingerprint, self.folder.name, self.trust_remote_code, release

    def spec(self, run: Run) -> SourceSpec:
        compute = find_compute(run)
        decodes = compute.can_decode(self.info)
        return SourceSpec(self.folder, self.info, self.trust_remote_code, compute, decodes)


def fetch_source(source: Source, run: Run) -> Checkpoint:
    """Adds the weights to a source's folder: downloaded, unpickled, normalised and merged."""
    folder, trusted = source.folder, source.trust_remote_code
    with run.step(f"Fetching the weights of {source.origin.label}") as advance:
        paths = source.origin.fetch(source.weight_files, advance)
        if source.weight_files[0].endswith(".bin"):
            paths = [_unpickled(path, trusted, run) for path in paths]
    done = source.normalised
    wrappers = wrapper_changes([t for path in paths for t in weight_files.read_safetensors(path)])
    done.changes += [change for change in wrappers if change not in done.changes]
    # An adapter names the modules of the whole model, so the decoder is taken out after it.
    text_only = done.text_only and not source.adapter
    if wrappers or done.quantization or text_only:
        paths = _rewritten(paths, done.quantization, text_only, run)
    if source.adapter:
        base = Path(tempfile.mkdtemp(dir=folder.parent))
        small_files.copy_small_files(source.origin, base, trusted)
        small_files.write_json(base / "config.json", done.whole_config)
        _link_weights(paths, base)
        merged = source.adapter.merged_into(base, trusted, source.paths, run)
        # Merging can untie the head, and so change what the config implies.
        tied = read_json(merged / "config.json").get("tie_word_embeddings", True)
        small_files.update_json(folder / "config.json", tie_word_embeddings=tied)
        config, digest = read_json(folder / "config.json"), folder_sha256(folder)
        source = replace(source, config=config, settings_fingerprint=digest)
        paths = sorted(merged.glob("*.safetensors"))
        paths = _rewritten(paths, {}, True, run) if done.text_only else paths
    tensors, info = _link_weights(paths, folder), get_model_info(source, run)
    source = replace(source, tensors=tensors, notices=source.notices + check_headers(tensors, info))
    return Checkpoint(**vars(source), info=info, fingerprint=folder_sha256(folder))


def _rewritten(
    paths: list[Path], quantization: dict[str, Any], text_only: bool, run: Run
) -> list[Path]:
    rewrite = run.job(
        jobs.rewrite_weights.rewrite, "reading the weights", "Normalising the weights"
    )
    inputs = paths, quantization, text_only, installed("torch", "transformers", "bitsandbytes")
    with blaming_input(SourceError):
        made = run.stage(
            "normalised", inputs, lambda to: rewrite(paths, to, quantization, text_only)
        )
    return sorted(made.folder.glob("*.safetensors"))


def _unpickled(path: Path, trusted: bool, run: Run) -> Path:
    weight_files.refuse_lfs_pointer(path)

    def convert(folder: Path) -> None:
        job = run.job(jobs.unpickle.to_safetensors, f"reading {path.name}")
        job(path, folder / weight_files.SAFETENSORS, trusted)

    return run.stage("unpickled", (path, trusted), convert).folder / weight_files.SAFETENSORS


def _link_weights(paths: list[Path], folder: Path) -> list[StoredTensor]:
    """Links the weight files into `folder` under the standard names, and lists their tensors.

    Converters find shards only by those names.
    """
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
