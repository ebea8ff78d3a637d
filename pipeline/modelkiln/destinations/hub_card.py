"""The one card of a Hub repo. What a person wrote in it survives each publish."""

import shlex
from collections.abc import Callable, Sequence

from modelkiln.common.markdown import code_block, text
from modelkiln.destinations import hub_layout as layout
from modelkiln.repository import card
from modelkiln.repository.consumers import left_out_lines
from modelkiln.repository.consumers.llama_server import llama_server_flags
from modelkiln.source.licence import split_card
from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.task import TASKS

_BEGIN = "<!-- modelkiln rewrites what follows, up to its end mark, at each publish. -->"
_END = "<!-- End of modelkiln's part. -->"


def merged_card(old: bytes, repo_id: str, manifests: Sequence[Manifest]) -> bytes:
    manifests = sorted(manifests, key=lambda manifest: manifest.variant)
    by_hand, body = split_card(old.decode("utf-8-sig", "replace").replace("\r\n", "\n"))
    derived = card.metadata(manifests)
    if isinstance(tags := by_hand.get("tags"), list):
        derived["tags"] = sorted({*derived["tags"], *(t for t in tags if isinstance(t, str))})
    if "license" in by_hand and derived.get("license", "unknown") == "unknown":
        derived.pop("license", None)
    before, _, rest = body.partition(_BEGIN)
    blocks = [before, _BEGIN, _generated(repo_id, manifests), _END, rest.partition(_END)[2]]
    body = "\n\n".join(filter(None, (block.strip("\n") for block in blocks)))
    return f"{card.front_matter(by_hand | derived)}\n{body}\n".encode()


def _generated(repo_id: str, manifests: Sequence[Manifest]) -> str:
    blocks = [f"# {text(repo_id)}", card.introduction(manifests), card.overview(manifests)]
    for manifest in manifests:
        pull = f"modelkiln pull hf://{repo_id} models --variant {shlex.quote(manifest.variant)}"
        blocks += [
            f"## {text(manifest.served_name)}",
            code_block(f"{pull}\nmodelkiln serve models", "sh"),
        ]
        if manifest.left_out:
            blocks += (f"{text(line)}." for line in left_out_lines(manifest))
        else:
            blocks += _COMMANDS[manifest.format](repo_id, manifest, manifests)
        blocks += card.results(manifest, heading="###")
    return "\n\n".join([*blocks, "## Licence", card.licence(manifests[0])])


def _ir_commands(repo_id: str, manifest: Manifest, _: Sequence[Manifest]) -> list[str]:
    loader = TASKS[manifest.task].optimum_class
    load = f"model = {loader}.from_pretrained({repo_id!r}, device={manifest.device!r})"
    return [code_block(f"from optimum.intel import {loader}\n\n{load}", "python")]


def _gguf_commands(repo_id: str, manifest: Manifest, all_variants: Sequence[Manifest]) -> list[str]:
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
    return [code_block(command, "sh") for command in others]


_COMMANDS: dict[Format, Callable[[str, Manifest, Sequence[Manifest]], list[str]]] = {
    "openvino": _ir_commands,
    "gguf": _gguf_commands,
}
