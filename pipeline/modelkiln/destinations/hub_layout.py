"""Where an artifact's files lie in a Hub repo that several variants share.

What a runtime opens is at the root, where `llama-server -hf`, Ollama and optimum-intel look. The
rest, which every variant has under the same names, is in `modelkiln/<variant>/`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from modelkiln.repository.artifact import CARD_FILE, SIGNATURE_FILE
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import MANIFEST_FILE, ArtifactId, Manifest
from modelkiln_serve.model.settings import Format

RECORDS = "modelkiln"
_SHARD = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_SOURCE_WEIGHTS = re.compile(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin")


def records_folder(variant: str) -> str:
    return f"{RECORDS}/{variant}"


def variants_in(repo_paths: Iterable[str]) -> list[str]:
    found = (re.fullmatch(rf"{RECORDS}/([^/]+)/{MANIFEST_FILE}", path) for path in repo_paths)
    return sorted(match[1] for match in found if match)


def answers_to(file: str, variant: str) -> bool:
    """Whether `llama-server -hf repo:variant` would take this file."""
    return bool(re.search(rf"(^|[-./]){re.escape(variant)}[.-]", file, re.IGNORECASE))


def _ir_place(variant: str, path: str) -> str | None:
    return None if path in (CARD_FILE, SIGNATURE_FILE, MANIFEST_FILE) else path


def _gguf_place(variant: str, path: str) -> str | None:
    if not path.endswith(".gguf"):
        return None
    return path if answers_to(path, variant) else f"{variant}-{path}"


def _is_ir_weights(manifest: Manifest, path: str) -> bool:
    return bool(re.fullmatch(r"openvino_[^/]*\.(xml|bin)", path))


def _is_gguf_weights(manifest: Manifest, path: str) -> bool:
    stem = _SHARD.sub("", place(manifest, manifest.entrypoint))
    return path.endswith(".gguf") and _SHARD.sub("", path) == stem


class _Layout(NamedTuple):
    at_root: Callable[[str, str], str | None]
    """The path of a variant's file, if it lies at the root. Published repos depend on it."""
    is_weights: Callable[[Manifest, str], bool]
    fills_root: bool
    """Whether its files have fixed names, so that a repo holds one variant of it."""


_LAYOUTS: dict[Format, _Layout] = {
    "openvino": _Layout(_ir_place, _is_ir_weights, fills_root=True),
    "gguf": _Layout(_gguf_place, _is_gguf_weights, fills_root=False),
}


def place(manifest: Manifest, path: str) -> str:
    at_root = _LAYOUTS[manifest.format].at_root(manifest.variant, path)
    return at_root or f"{records_folder(manifest.variant)}/{path}"


def places(manifest: Manifest) -> dict[str, str]:
    paths = [*(entry.path for entry in manifest.files), SIGNATURE_FILE, MANIFEST_FILE]
    return {path: place(manifest, path) for path in paths}


def leftovers(manifest: Manifest, repo_paths: Collection[str]) -> set[str]:
    """Files that a runtime could take for this variant's, whether or not a manifest lists them."""
    own, is_weights = f"{records_folder(manifest.variant)}/", _LAYOUTS[manifest.format].is_weights
    return {path for path in repo_paths if path.startswith(own) or is_weights(manifest, path)}


def check_shared(
    url: str, coming: Sequence[ArtifactId], staying: Sequence[Manifest], repo_paths: Collection[str]
) -> None:
    """Raises unless these variants can share one repo."""
    remedy = "publish it to a repo of its own, picking it with --variant"
    owners: dict[str, ArtifactId] = {}
    for artifact in [*staying, *coming]:
        claims = [f"the variant {artifact.variant}"]
        if _LAYOUTS[artifact.format].fills_root:
            claims.append("the repo's root, which holds one OpenVINO variant")
        elif isinstance(artifact, Manifest):
            claims += places(artifact).values()
        for claim in claims:
            if (owner := owners.setdefault(claim, artifact)) is not artifact:
                raise InputError(
                    f"{artifact.served_name} cannot go to {url}: {owner.served_name} needs "
                    f"{claim} too; {remedy}"
                )
    weights = next(filter(_SOURCE_WEIGHTS.fullmatch, repo_paths), None)
    if weights and any(_LAYOUTS[artifact.format].fills_root for artifact in coming):
        raise InputError(
            f"{url} holds a checkpoint ({weights}), whose config and tokenizer an OpenVINO "
            "variant would overwrite; publish to another repo"
        )
