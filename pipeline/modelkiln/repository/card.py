"""Writes the model card, an artifact's README.md, for the one who downloads it.

It is made from that artifact's manifest alone. Its digest is sealed into the manifest, so it could
not follow the other variants as they come and go. A Hub repo's shared card shows them all.
"""

from collections.abc import Sequence
from typing import Any

from modelkiln.common.markdown import code_block, table, text
from modelkiln.repository.card_keys import front_matter, licence_keys
from modelkiln.repository.consumers import consumers_of, left_out_lines
from modelkiln.repository.figures import hub_id, in_words, measurements, provenance
from modelkiln.repository.variants import Variant, variant_table
from modelkiln_serve.model.manifest import GateResult, Manifest, SourceRecord
from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.task import TASKS

FORMAT_TITLES: dict[Format, str] = {"openvino": "OpenVINO IR", "gguf": "GGUF"}


def render_card(manifest: Manifest) -> str:
    blocks = [
        f"# {text(manifest.served_name)}",
        introduction([manifest]),
        *overview([Variant.of(manifest)]),
        *losses(manifest),
        "## Run it",
        *_commands(manifest),
        "## How it was proven",
        *evidence(manifest),
        "## Licence",
        licence([manifest]),
    ]
    return front_matter(metadata([manifest])) + "\n" + "\n\n".join(blocks) + "\n"


def metadata(manifests: Sequence[Manifest]) -> dict[str, Any]:
    """Returns the card's front matter. The Hub refuses a commit if that breaks its rules."""
    formats = {manifest.format for manifest in manifests}
    keys = licence_keys([terms for manifest in manifests for terms in manifest.source.licences])
    if bases := sorted(filter(None, {hub_id(manifest.source) for manifest in manifests})):
        keys["base_model"] = bases[0] if len(bases) == 1 else bases
        is_tuned = any(manifest.source.adapter for manifest in manifests)
        keys["base_model_relation"] = "finetune" if is_tuned else "quantized"
    tags = {"modelkiln", *formats, *(manifest.quant for manifest in manifests)}
    if any(TASKS[manifest.task].routes[0] == "chat/completions" for manifest in manifests):
        tags.add("conversational")
    library = next(name for name in FORMAT_TITLES if name in formats)
    task = TASKS[manifests[0].task].hub_tag
    return keys | {"library_name": library, "pipeline_tag": task, "tags": sorted(tags)}


def introduction(manifests: Sequence[Manifest]) -> str:
    origins = " and ".join(sorted({_origin(manifest.source) for manifest in manifests}))
    if all(manifest.verified for manifest in manifests):
        which = "Each variant" if len(manifests) > 1 else "It"
        proof = f"{which} has answered real requests on the device that the table names."
    else:
        proof = "**Not proven yet:** run `modelkiln smoke` on a machine that has its device."
    for kind in sorted({m.source.dequantized for m in manifests if m.source.dequantized}):
        proof += f" The source was already {kind}; every figure compares with it dequantized."
    return f"Made by modelkiln from {origins}. {proof}"


def overview(variants: Sequence[Variant]) -> list[str]:
    """Gives the table of variants, and the list of its notes if it has any."""
    (headings, *rows), notes = variant_table(variants)
    listed = "\n".join(f"- {text(note)}" for note in notes)
    return list(filter(None, [table(headings, rows), listed]))


def losses(manifest: Manifest) -> list[str]:
    """Says in plain words how it was quantized, and what that cost."""
    return list(map(text, in_words(manifest.gates, manifest.quantization, advise=False)))


def evidence(manifest: Manifest) -> list[str]:
    """Gives its origin, each gate's result, and every figure."""
    made_as = f"It is {FORMAT_TITLES[manifest.format]} {manifest.quant}."
    blocks = [text(f"{provenance(manifest.source, manifest.created)} {made_as}")]
    blocks.append(gate_table(manifest.gates))
    if measured := measurements(manifest.gates):
        blocks.append(table(["Figure", "Value"], measured))
    if tools := ", ".join(f"{name} {version}" for name, version in manifest.tools.items()):
        blocks.append(f"Built with {text(tools)}.")
    return blocks


def gate_table(gates: Sequence[GateResult]) -> str:
    rows = []
    for gate in gates:
        rows.append([gate.gate, gate.status, gate.device or "", gate.message])
        rows += [["", "warning", "", warning] for warning in gate.warnings]
    return table(["Gate", "Result", "Device", "Detail"], rows)


def licence(manifests: Sequence[Manifest]) -> str:
    sentences = []
    for source in (manifest.source for manifest in manifests):
        if name := source.license_name or source.license:
            sentences.append(f"The source's licence, {text(name)}, applies to these files too.")
        else:
            sentences.append(
                "The source's card names no licence. Find out its terms before you use or share "
                "this."
            )
        if (terms := source.adapter_terms) and (name := terms.license_name or terms.license):
            sentences.append(f"The adapter's licence, {text(name)}, applies to them as well.")
    return " ".join(dict.fromkeys(sentences))


def _commands(manifest: Manifest) -> list[str]:
    return [
        f"From this folder; clients ask for the model {text(manifest.served_name)}.",
        code_block("modelkiln serve .", "sh"),
        *(block for each in consumers_of(manifest) for block in each.card_blocks(manifest)),
        *(f"{text(line)}." for line in left_out_lines(manifest)),
    ]


def _origin(source: SourceRecord) -> str:
    adapter = f", with the adapter {text(source.adapter)} merged in" if source.adapter else ""
    if not (model := hub_id(source)):
        return f"a local checkpoint{adapter}"
    commit = f" at commit {text(source.commit[:12])}" if source.commit else ""
    return f"[{text(model)}](https://huggingface.co/{model}){commit}{adapter}"
