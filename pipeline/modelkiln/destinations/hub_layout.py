"""Where an artifact's files lie in a Hub repo that several variants share.

What a runtime opens is at the root, where `llama-server -hf`, Ollama and optimum-intel look. The
rest, which every variant has under the same names, is in `modelkiln/<variant>/`.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from modelkiln.repository.artifact import CARD_FILE, SIGNATURE_FILE
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import MANIFEST_FILE, Manifest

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


def place(manifest: Manifest, path: str) -> str:
    """The path in the repo. Published repos depend on this rule: never change it."""
    own_folder = f"{records_folder(manifest.variant)}/{path}"
    if manifest.format == "openvino":
        return own_folder if path in (CARD_FILE, SIGNATURE_FILE, MANIFEST_FILE) else path
    if not path.endswith(".gguf"):
        return own_folder
    return path if answers_to(path, manifest.variant) else f"{manifest.variant}-{path}"


def places(manifest: Manifest) -> dict[str, str]:
    paths = [*(entry.path for entry in manifest.files), SIGNATURE_FILE, MANIFEST_FILE]
    return {path: place(manifest, path) for path in paths}


def leftovers(manifest: Manifest, repo_paths: Collection[str]) -> set[str]:
    """Files that a runtime could take for this variant's, whether or not a manifest lists them."""
    own = {p for p in repo_paths if p.startswith(f"{records_folder(manifest.variant)}/")}
    if manifest.format == "openvino":
        return own | {p for p in repo_paths if re.fullmatch(r"openvino_[^/]*\.(xml|bin)", p)}
    stem = _SHARD.sub("", place(manifest, manifest.entrypoint))
    return own | {p for p in repo_paths if p.endswith(".gguf") and _SHARD.sub("", p) == stem}


def check_shared(
    url: str, coming: Sequence[Manifest], staying: Sequence[Manifest], repo_paths: Collection[str]
) -> None:
    """Raises unless these variants can share one repo."""
    remedy = "publish it to a repo of its own, picking it with --variant"
    owners: dict[str, Manifest] = {}
    for manifest in [*staying, *coming]:
        claims = [f"the variant {manifest.variant}"]
        if manifest.format == "openvino":
            claims.append("the repo's root, which holds one OpenVINO variant")
        else:
            claims += [path for path in places(manifest).values() if path.endswith(".gguf")]
        for claim in claims:
            if (owner := owners.setdefault(claim, manifest)) is not manifest:
                raise InputError(
                    f"{manifest.served_name} cannot go to {url}: {owner.served_name} needs "
                    f"{claim} too; {remedy}"
                )
    weights = next(filter(_SOURCE_WEIGHTS.fullmatch, repo_paths), None)
    if weights and any(manifest.format == "openvino" for manifest in coming):
        raise InputError(
            f"{url} holds a checkpoint ({weights}), whose config and tokenizer an OpenVINO "
            "variant would overwrite; publish to another repo"
        )
