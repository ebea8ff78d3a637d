"""Updates the one card of a Hub repo. What a person wrote in it survives each publish."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from typing import Any

from modelkiln.common.markdown import code_block, text
from modelkiln.destinations import hub_layout as layout
from modelkiln.destinations.registry import json_object
from modelkiln.reports.plots import render_plot, size_against_loss
from modelkiln.repository import card
from modelkiln.repository.card_keys import front_matter, split_card
from modelkiln.repository.consumers import left_out_lines
from modelkiln.repository.consumers.llama_server import llama_server_flags
from modelkiln.repository.variants import Variant
from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.task import TASKS

PLOT_FILE = f"{layout.RECORDS}/size-against-loss.svg"
_BEGIN = "<!-- modelkiln rewrites what follows, up to its end mark, at each publish. -->"
_END = "<!-- End of modelkiln's part. -->"
_OUR_KEYS = re.compile(r"<!-- Keys that modelkiln set: (.*) -->")
_HOW_TO_CHOOSE = (
    "To choose, take the variant that is closest to the source among those whose memory your "
    "device can spare. A smaller one is usually faster, and leaves room for a longer context."
)
# Keys that make one statement together, so that a person who sets one owns the others too.
_GROUPS = (
    ("license", "license_name", "license_link"),
    ("base_model", "base_model_relation"),
    ("library_name",),
    ("pipeline_tag",),
)


def merged_card(
    old: bytes,
    repo_id: str,
    manifests: Sequence[Manifest],
    earlier: Sequence[Manifest],
    repo_paths: Collection[str],
) -> bytes:
    """Returns the repo's `old` card, with modelkiln's part and keys rewritten for `manifests`.

    `earlier` are the manifests that the old card was written for.
    """
    manifests = sorted(manifests, key=lambda manifest: manifest.variant)
    keys, body = split_card(old.decode("utf-8-sig", "replace").replace("\r\n", "\n"))
    before, _, rest = body.partition(_BEGIN)
    derived = card.metadata(manifests)
    tags = keys["tags"] if isinstance(keys.get("tags"), list) else [keys.get("tags")]
    if new_tags := [tag for tag in derived["tags"] if tag not in tags]:
        keys["tags"] = [*filter(None, tags), *new_tags]
    # In a checkpoint's own repo, the keys describe the checkpoint.
    is_guest = layout.checkpoint_in(repo_paths)
    ours = {} if is_guest else _update_keys(keys, _keys_we_set(rest, earlier), derived)
    record = json.dumps(ours).replace(">", "\\u003e")
    generated = [f"<!-- Keys that modelkiln set: {record} -->", _generated(repo_id, manifests)]
    blocks = [before, _BEGIN, *generated, _END, rest.partition(_END)[2]]
    body = "\n\n".join(filter(None, (block.strip("\n") for block in blocks)))
    return f"{front_matter(keys)}\n{body}\n".encode()


def card_plot(manifests: Sequence[Manifest]) -> bytes | None:
    """Draws the card's plot as an SVG file, if at least two variants have a point in it."""
    plot = size_against_loss([Variant.of(manifest) for manifest in _largest_first(manifests)])
    return render_plot(plot).encode() if len(plot.series) > 1 else None


def _largest_first(manifests: Sequence[Manifest]) -> list[Manifest]:
    return sorted(manifests, key=lambda m: (-(Variant.of(m).bytes or 0), m.variant))


def _keys_we_set(generated: str, earlier: Sequence[Manifest]) -> dict[str, Any]:
    if record := _OUR_KEYS.search(generated):
        return json_object(record[1].encode())
    # A card from before there was such a record got its keys from the manifests.
    ordered = sorted(earlier, key=lambda manifest: manifest.variant)
    return card.metadata(ordered) if generated and ordered else {}


def _update_keys(
    keys: dict[str, Any], set_before: dict[str, Any], derived: dict[str, Any]
) -> dict[str, Any]:
    """Updates the groups that are absent or as we left them, and gives the keys that it set."""
    ours: dict[str, Any] = {}
    for group in _GROUPS:
        if all(keys.get(key) in (None, set_before.get(key)) for key in group):
            ours |= {key: derived[key] for key in group if key in derived}
            for key in set(group) - derived.keys():
                keys.pop(key, None)
    keys.update(ours)
    return ours


def _generated(repo_id: str, manifests: Sequence[Manifest]) -> str:
    ordered = _largest_first(manifests)
    blocks = [f"# {text(repo_id)}", card.introduction(manifests)]
    blocks += card.overview([Variant.of(manifest) for manifest in ordered])
    if card_plot(manifests):
        blocks.append(f"![Each variant's size against its distance from the source]({PLOT_FILE})")
    if len(manifests) > 1:
        blocks.append(_HOW_TO_CHOOSE)
    for manifest in ordered:
        pull = f"modelkiln pull hf://{repo_id} models --variant {shlex.quote(manifest.variant)}"
        blocks += [
            f"## {text(manifest.served_name)}",
            *card.losses(manifest),
            code_block(f"{pull}\nmodelkiln serve models", "sh"),
        ]
        if manifest.left_out:
            blocks += (f"{text(line)}." for line in left_out_lines(manifest))
        else:
            blocks += _COMMANDS[manifest.format](repo_id, manifest, manifests)
        folded = "<details><summary>How it was proven</summary>"
        blocks += [folded, *card.evidence(manifest), "</details>"]
    return "\n\n".join([*blocks, "## Licence", card.licence(manifests)])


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
        shlex.join(["llama-server", *model, *llama_server_flags(manifest, any_device=True)]),
        shlex.join(["ollama", "run", f"hf.co/{repo_id}:{label}"]),
    ]
    return [code_block(command, "sh") for command in others]


_COMMANDS: dict[Format, Callable[[str, Manifest, Sequence[Manifest]], list[str]]] = {
    "openvino": _ir_commands,
    "gguf": _gguf_commands,
}
