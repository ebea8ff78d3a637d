"""The OpenVINO IR format."""

import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.formats.base import Backend, Build
from pipeline.formats.openvino import comparison, options, precision, weights
from pipeline.formats.openvino.ir import read_graph
from pipeline.gates.findings import Findings
from pipeline.quantize import stages
from pipeline.quantize.inputs import Rewrite
from pipeline.repository.ovms import minimum_release, render_graph
from pipeline.runs import Run
from pipeline.source.checkout import Source
from pipeline.source.reference import Blueprint
from serve.configs import ovms
from serve.documents import read_json
from serve.engines.model_files import IR_FILE
from serve.errors import KilnError
from serve.manifest import Manifest, TensorEntry
from serve.shape import shape_from_config

if TYPE_CHECKING:
    from pipeline.recipe.model import Target

_CONVERT = "pipeline.formats.openvino.convert"
_TOKENIZERS = ("openvino_tokenizer.xml", "openvino_detokenizer.xml")
_TOOLS = ("optimum-intel", "nncf", "openvino", "openvino-tokenizers", "openvino-genai")


class OpenVinoBackend(Backend):
    name = "openvino"
    quants = options.QUANTS
    inspect_job = "pipeline.formats.openvino.inspection:inspect"
    describe_job = "pipeline.formats.openvino.inspection:describe_runtime"
    logits_module = "pipeline.formats.openvino.logits"

    def logits_device(self, device: str) -> str:
        return "CPU" if device == "NPU" else device

    def check_target(self, target: "Target") -> None:
        options.check_target(target)

    def fit_to_model(self, target: "Target", blueprint: Blueprint) -> "Target":
        return options.fit_to_model(target, blueprint)

    def refusal(self, source: Source, blueprint: Blueprint, run: Run) -> str | None:
        kind = source.config["model_type"]
        reason: str | None = run.workers.run(f"{_CONVERT}:refusal", kind, what="optimum-intel")
        return reason

    def estimate_bytes(self, target: "Target", blueprint: Blueprint) -> int:
        return options.estimate_bytes(target, blueprint)

    def prefetch(self, run: Run) -> None:
        """The exporter is installed with modelkiln."""

    def build(self, build: Build) -> str:
        run, source, quant = build.run, build.source, build.target.quant
        with run.progress.stage("Converting to OpenVINO IR"):
            arguments = quant == "fp16", build.blueprint.tokenizer, source.trust_remote_code
            job = f"{_CONVERT}:convert"
            run.workers.run(job, source.folder, build.folder, *arguments, what="optimum-intel")
        if quant != "fp16":
            floats = (build.folder / IR_FILE).rename(build.scratch / IR_FILE)
            (build.folder / IR_FILE).with_suffix(".bin").rename(floats.with_suffix(".bin"))
            self._compress(build, floats, build.folder / IR_FILE)
        return IR_FILE

    def _compress(self, build: Build, floats: Path, output: Path) -> None:
        run, target = build.run, build.target
        if target.effort == "best":
            modules = "pipeline.formats.openvino.rewriter", self.logits_module
            stages.quantize_accurately(build, Rewrite(*modules, floats, output, target))
            return
        calibrates = target.awq or target.scale_estimation
        windows = stages.calibration_windows(build) if calibrates else None
        with run.progress.stage(f"Compressing to {target.quant}"):
            job = "pipeline.formats.openvino.compress:compress"
            run.workers.run(job, floats, output, target, windows, what="NNCF")

    def tools(self, source: Source) -> dict[str, str]:
        return {name: version(name) for name in (*_TOOLS, "transformers", "torch")}

    def serving_files(self, manifest: Manifest) -> dict[str, bytes]:
        return {ovms.GRAPH_FILE: render_graph(manifest)}

    def server_commands(self, manifest: Manifest, root: Path) -> dict[str, str]:
        command = ["ovms", "--config_path", str(root / ovms.CONFIG_FILE), "--rest_port", "8000"]
        server = f"OpenVINO Model Server {minimum_release(manifest)} or later"
        return {server: shlex.join([*command, "--rest_bind_address", "127.0.0.1"])}

    def check_layout(self, path: Path, findings: Findings) -> None:
        for name in _TOKENIZERS:
            try:
                read_graph(path / name)
            except KilnError as error:
                findings.fail(str(error))
        graph = read_graph(path / IR_FILE)
        read_json(path / "config.json")
        if "ReadValue" not in graph.operations or "beam_idx" not in graph.inputs:
            findings.fail("the IR is stateless, so it cannot be batched; export it as stateful")
        if "ScaledDotProductAttention" not in graph.operations:
            findings.fail(
                "the IR has no fused attention (ScaledDotProductAttention), so it cannot be "
                "batched; export it with SDPA attention"
            )

    def check_serving_files(self, folder: Path, manifest: Manifest, findings: Findings) -> None:
        entry = ovms.read_graph(folder / ovms.GRAPH_FILE, manifest.name)
        if not entry or entry.fault:
            findings.fail((entry and entry.fault) or f"{ovms.GRAPH_FILE} does not generate text")
        elif entry.path.resolve() != folder.resolve():
            findings.fail(f"{ovms.GRAPH_FILE} points at {entry.path}, not at its own folder")
        elif entry.device != manifest.device:
            findings.fail(f"{ovms.GRAPH_FILE} names {entry.device}, not {manifest.device}")

    def inventory(self, path: Path) -> list[TensorEntry]:
        return weights.inventory(read_graph(path / IR_FILE))

    def check_structure(self, path: Path, findings: Findings) -> None:
        stated = shape_from_config(read_json(path / "config.json")).layers
        indexes = (re.search(r"\.(\d+)\.", tensor.name) for tensor in self.inventory(path))
        layers = {index[1] for index in indexes if index}
        if layers and len(layers) != stated:
            findings.fail(f"config.json has {stated} layers, and the IR has {len(layers)}")

    def stated_quants(self, path: Path) -> list[str]:
        return precision.stated_quants(path, read_graph(path / IR_FILE))

    def check_precision(
        self, quant: str, ratio: float | None, tensors: list[TensorEntry], findings: Findings
    ) -> None:
        precision.check_precision(quant, ratio, tensors, findings)

    def check_against_source(self, path: Path, blueprint: Blueprint, findings: Findings) -> None:
        comparison.check_against_source(read_graph(path / IR_FILE), blueprint, findings)

    def samples(self, path: Path, blueprint: Blueprint) -> dict[str, list[float]]:
        return comparison.samples(read_graph(path / IR_FILE), blueprint)


BACKEND = OpenVinoBackend()
