"""Decides where an artifact's files lie in a Hub repo that several variants share.

What a runtime opens is at the root, where `llama-server -hf`, Ollama and optimum-intel look. The
rest, which every variant has under the same names, is in `modelkiln/<variant>/`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from modelkiln.repository.artifact import CARD_FILE, LICENCE_FILE, SIGNATURE_FILE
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
    """Tells whether `llama-server -hf repo:variant` would pick this file."""
    return bool(re.search(rf"(^|[-./]){re.escape(variant)}[.-]", file, re.IGNORECASE))


def _ir_place(variant: str, path: str) -> str | None:
    # The root's card and licence are the owner's to edit.
    is_record = path in (CARD_FILE, SIGNATURE_FILE, MANIFEST_FILE) or LICENCE_FILE.fullmatch(path)
    return None if is_record else path


def _gguf_place(variant: str, path: str) -> str | None:
    if not path.endswith(".gguf"):
        return None
    return path if answers_to(path, variant) else f"{variant}-{path}"


def _is_ir_weights(artifact: ArtifactId, path: str) -> bool:
    return bool(re.fullmatch(r"openvino_[^/]*\.(xml|bin)", path))


def _is_gguf_weights(artifact: ArtifactId, path: str) -> bool:
    if not isinstance(artifact, Manifest):
        return False  # Its file has no name yet.
    stem = _SHARD.sub("", place(artifact, artifact.entrypoint))
    return path.endswith(".gguf") and _SHARD.sub("", path) == stem


class _Layout(NamedTuple):
    at_root: Callable[[str, str], str | None]
    """Maps a variant and its file to a path at the root, or None. Published repos depend on it."""
    is_weights: Callable[[ArtifactId, str], bool]
    fills_root: bool
    """Whether the format's files have fixed names, so that a repo can hold only one variant."""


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


def stored_places(manifest: Manifest, repo_paths: Collection[str]) -> dict[str, str]:
    """Locates a published variant's files. Earlier repos have an IR's licence at the root."""
    return {
        path: path if LICENCE_FILE.fullmatch(path) and at not in repo_paths else at
        for path, at in places(manifest).items()
    }


def refuse_foreign_files(url: str, coming: ArtifactId, foreign: Collection[str]) -> None:
    """Raises if the variant clashes with a file that modelkiln did not publish.

    It clashes if it would overwrite the file, or if a runtime would load the file as part of it.
    """
    needed = places(coming).values() if isinstance(coming, Manifest) else ()
    for path in sorted(foreign):
        if path in needed or _LAYOUTS[coming.format].is_weights(coming, path):
            raise InputError(
                f"{url} holds {path}, which modelkiln did not publish, and {coming.served_name} "
                "would overwrite it or be mixed with it; delete it there, or choose another repo"
            )


def checkpoint_in(repo_paths: Collection[str]) -> str | None:
    """Returns the path of a transformers weights file, if the repo has one."""
    return next(filter(_SOURCE_WEIGHTS.fullmatch, repo_paths), None)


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
    weights = checkpoint_in(repo_paths)
    if weights and any(_LAYOUTS[artifact.format].fills_root for artifact in coming):
        raise InputError(
            f"{url} holds a checkpoint ({weights}), whose config and tokenizer an OpenVINO "
            "variant would overwrite; publish to another repo"
        )
