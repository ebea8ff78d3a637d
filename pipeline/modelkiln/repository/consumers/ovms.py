"""Writes OpenVINO Model Server's `config.json`, which lists each artifact's graph."""

import json
import shlex
from pathlib import Path

from pydantic_core import from_json

from modelkiln.common.findings import Findings
from modelkiln.common.markdown import code_block
from modelkiln.repository.consumers.base import Consumer
from modelkiln.repository.consumers.ovms_graph import minimum_release, render_graph
from modelkiln.repository.consumers.ownership import is_derived, plain_name_holders, refuse_clashes
from modelkiln_serve.configs.ovms import (
    CONFIG_FILE,
    GRAPH_FILE,
    GRAPH_LIST,
    MODEL_LIST,
    listed_items,
    load_config,
    read_graph,
)
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.encoder_steps import EncoderSteps
from modelkiln_serve.model.manifest import ArtifactId, Manifest


class OpenVinoModelServer(Consumer):
    name = "OpenVINO Model Server"
    format = "openvino"
    root_config = CONFIG_FILE

    def title(self, manifest: Manifest) -> str:
        return f"{self.name} {minimum_release(manifest)} or later"

    def names(self, manifest: Manifest, holds_plain_name: bool) -> list[str]:
        # This server has no aliases, and a second entry would load the model twice.
        return [manifest.name if holds_plain_name else manifest.served_name]

    def repository_command(self, manifest: Manifest, root: Path) -> str:
        command = ["ovms", "--config_path", str(root / CONFIG_FILE), "--rest_port", "8000"]
        return shlex.join([*command, "--rest_bind_address", "127.0.0.1"])

    def card_blocks(self, manifest: Manifest) -> list[str]:
        return [
            f"With {self.title(manifest)}, from the root of the repository that holds this "
            f"folder; its `{CONFIG_FILE}` gives the model's name:",
            code_block(self.repository_command(manifest, Path()), "sh"),
        ]

    def why_not(self, manifest: Manifest, steps: EncoderSteps) -> str | None:
        if manifest.task == "rerank" and Device.parse(manifest.device).is_npu:
            return "it does not give a reranker the fixed shapes that an NPU needs"
        return super().why_not(manifest, steps)

    def artifact_files(self, manifest: Manifest) -> dict[str, bytes]:
        return {GRAPH_FILE: render_graph(manifest)}

    def check_artifact_files(self, folder: Path, manifest: Manifest, findings: Findings) -> None:
        entry = read_graph(folder / GRAPH_FILE, manifest.name)
        if not entry or entry.fault:
            findings.fail(
                (entry and entry.fault) or f"{GRAPH_FILE} has no calculator for this model"
            )
        elif entry.path.resolve() != folder.resolve():
            findings.fail(f"{GRAPH_FILE} points at {entry.path}, not at its own folder")
        elif Device.parse(entry.device or "").name != Device.parse(manifest.device).name:
            findings.fail(f"{GRAPH_FILE} names {entry.device}, not {manifest.device}")

    def render_root_config(
        self, path: Path, manifests: list[Manifest], coming: list[ArtifactId]
    ) -> bytes:
        config = load_config(path) if path.exists() else {MODEL_LIST: []}
        config[GRAPH_LIST] = [
            item
            for item in config.get(GRAPH_LIST, [])
            if not is_derived(path.parent, item["name"], item.get("base_path", ""))
        ]
        holders = plain_name_holders(manifests)
        derived = {self.names(m, m.served_name in holders)[0]: m.location for m in manifests}
        held = {manifest.name for manifest in manifests}
        needed = (new.served_name if new.name in held else new.name for new in coming)
        refuse_clashes(path, (item["name"] for item in listed_items(config)), [*derived, *needed])
        config[GRAPH_LIST] += [{"name": name, "base_path": base} for name, base in derived.items()]
        return (json.dumps(config, indent=2, ensure_ascii=False) + "\n").encode()

    def is_cut_short(self, root_config: bytes) -> bool:
        try:
            from_json(root_config)
        except ValueError as error:
            return str(error).startswith("EOF while parsing")
        return False
