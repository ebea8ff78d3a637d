"""The one card of a Hub repo. What a person wrote in it survives each publish."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from modelkiln.common.markdown import code_block, text
from modelkiln.destinations import hub_layout as layout
from modelkiln.repository import card
from modelkiln.repository.consumers.llama_server import llama_server_flags
from modelkiln_serve.model.manifest import Manifest

_BEGIN = "<!-- modelkiln rewrites what follows, up to its end mark, at each publish. -->"
_END = "<!-- End of modelkiln's part. -->"
_OPTIMUM_CLASSES = {
    "vision": "OVModelForVisualCausalLM",
    "embeddings": "OVModelForFeatureExtraction",
    "rerank": "OVModelForSequenceClassification",
}
_FRONT_MATTER = re.compile(r"\A\s*---\n(.*?\n)?---(?:\n|\Z)", re.DOTALL)


def merged_card(old: bytes, repo_id: str, manifests: Sequence[Manifest]) -> bytes:
    manifests = sorted(manifests, key=lambda manifest: manifest.variant)
    by_hand, body = _split(old.decode("utf-8-sig", "replace").replace("\r\n", "\n"))
    derived = card.metadata(manifests)
    if isinstance(tags := by_hand.get("tags"), list):
        derived["tags"] = sorted({*derived["tags"], *(t for t in tags if isinstance(t, str))})
    if "license" in by_hand and derived.get("license", "unknown") == "unknown":
        derived.pop("license", None)
    before, _, rest = body.partition(_BEGIN)
    blocks = [before, _BEGIN, _generated(repo_id, manifests), _END, rest.partition(_END)[2]]
    body = "\n\n".join(filter(None, (block.strip("\n") for block in blocks)))
    return f"{card.front_matter(by_hand | derived)}\n{body}\n".encode()


def _split(document: str) -> tuple[dict[str, Any], str]:
    if found := _FRONT_MATTER.match(document):
        try:
            keys = YAML(typ="safe", pure=True).load(found[1] or "") or {}
        except (YAMLError, RecursionError, ValueError):
            keys = None
        if isinstance(keys, dict):
            return keys, document[found.end() :]
    return {}, document


def _generated(repo_id: str, manifests: Sequence[Manifest]) -> str:
    blocks = [f"# {text(repo_id)}", card.introduction(manifests), card.overview(manifests)]
    for manifest in manifests:
        blocks += [f"## {text(manifest.served_name)}", *_commands(repo_id, manifest, manifests)]
        blocks += card.results(manifest, heading="###")
    return "\n\n".join([*blocks, "## Licence", card.licence(manifests[0])])


def _commands(repo_id: str, manifest: Manifest, all_variants: Sequence[Manifest]) -> list[str]:
    variant = shlex.quote(manifest.variant)
    ours = f"modelkiln pull hf://{repo_id} models --variant {variant}\nmodelkiln serve models"
    if manifest.format == "openvino":
        loader = _OPTIMUM_CLASSES.get(manifest.task, "OVModelForCausalLM")
        python = (
            f"from optimum.intel import {loader}\n\n"
            f"model = {loader}.from_pretrained({repo_id!r}, device={manifest.device!r})"
        )
        return [code_block(ours, "sh"), code_block(python, "python")]
    files = [layout.place(other, other.entrypoint) for other in all_variants]
    file, tagged = layout.place(manifest, manifest.entrypoint), f"{repo_id}:{manifest.variant}"
    ambiguous = sum(layout.answers_to(other, manifest.variant) for other in files) > 1
    model = ["-hf", repo_id, "--hf-file", file] if ambiguous else ["-hf", tagged]
    # Ollama takes a quant's label or a file's name.
    label = manifest.variant if manifest.variant == manifest.quant and not ambiguous else file
    others = [
        shlex.join(["llama-server", *model, *llama_server_flags(manifest)]),
        shlex.join(["ollama", "run", f"hf.co/{repo_id}:{label}"]),
    ]
    return [code_block(command, "sh") for command in (ours, *others)]
