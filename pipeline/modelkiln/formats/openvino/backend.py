"""The OpenVINO IR format."""

import re
import shutil
from importlib.metadata import version
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.formats import calibrated
from modelkiln.formats.base import Backend, Build, RuntimeJobs
from modelkiln.formats.openvino import (
    comparison,
    conversion,
    jobs,
    layout,
    options,
    precision,
    toolchain,
    weights,
)
from modelkiln.formats.openvino.ir import read_graph
from modelkiln.quantize.inputs import Rewrite
from modelkiln.recipe.model import Target
from modelkiln.recipe.openvino import QUANTS
from modelkiln.source.reference import ModelInfo, Reference, is_vision_tensor
from modelkiln.source.resolve import Source
from modelkiln.stages.run import Run
from modelkiln_serve.model.files import main_ir, model_irs, read_facts
from modelkiln_serve.model.manifest import TensorEntry

# The exporter takes more vision models than GenAI can run.
_GENAI_VISION_TYPES = {
    "llava",
    "llava_next",
    "llava_next_video",
    "llava-qwen2",
    "minicpmv",
    "minicpmo",
    "internvl_chat",
    "phi3_v",
    "phi4mm",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "gemma3",
    "gemma3n",
    "gemma4",
    "qwen3_5",
    "qwen3_5_moe",
}


class OpenVinoBackend(Backend):
    name = "openvino"
    quants = QUANTS
    runtime_packages = ("openvino", "openvino-genai", "openvino-tokenizers")
    holds_its_output = True
    runtime_jobs = RuntimeJobs(
        jobs.inspection.inspect, jobs.inspection.describe_runtime, jobs.logits.window_logits
    )

    def logits_device(self, device: str) -> str:
        return "CPU" if device == "NPU" else device

    def resolve_defaults(self, target: Target, info: ModelInfo) -> Target:
        return options.resolve_defaults(target, info)

    def unsupported_reason(self, source: Source, info: ModelInfo, run: Run) -> str | None:
        kind, exporter = source.config["model_type"], f"optimum-intel {version('optimum-intel')}"
        if info.task == "vision" and kind not in _GENAI_VISION_TYPES:
            return (
                f"OpenVINO GenAI {version('openvino-genai')} cannot serve a {kind!r} vision model"
            )
        if not (bounds := conversion.transformers_range(source, info, run)):
            return f"{exporter} does not support the model type {kind!r} for {info.task}"
        if not toolchain.suitable_version(*bounds):
            return (
                f"{exporter} converts {kind!r} only with transformers {bounds[0] or 'any'} to "
                f"{bounds[1] or 'any'}, and modelkiln has {version('transformers')} and "
                f"{', '.join(toolchain.PINNED)}"
            )
        return None

    def estimate_bytes(self, target: Target, info: ModelInfo) -> int:
        return options.estimate_bytes(target, info)

    def prefetch(self, run: Run) -> None:
        with run.progress.stage("Getting older transformers versions"):
            for pinned in toolchain.PINNED:
                toolchain.module_paths(pinned)

    def converter_identity(self) -> object:
        return conversion.identity()

    def build(self, build: Build) -> str:
        run, unquantized = build.run, conversion.converted(build)
        main, *others = graphs = model_irs(unquantized)
        is_final = build.target.quant == "fp16"
        large = [] if is_final else [f"{xml.stem}.*" for xml in graphs]
        left_out = shutil.ignore_patterns(".*", *large)
        shutil.copytree(unquantized, build.folder, ignore=left_out, dirs_exist_ok=True)
        if not is_final:
            self._compress(build, main, build.folder / main.name)
            # A vision tower suffers more from 4 bits than it saves.
            int8 = build.target.model_copy(update={"quant": "int8"})
            for xml in others:
                compress = run.job(
                    jobs.compress.compress, "NNCF", f"Compressing {xml.stem} to int8"
                )
                compress(xml, build.folder / xml.name, int8, None)
        return main.name

    def _compress(self, build: Build, unquantized: Path, output: Path) -> None:
        run, target = build.run, build.target
        if calibrated.solver_applies(build):
            rewrite, rewriter = Rewrite(unquantized, output, target), jobs.rewriter.OpenVinoRewriter
            calibrated.quantize_accurately(build, rewrite, rewriter, self.runtime_jobs)
            return
        calibrates = target.awq or target.scale_estimation
        windows = calibrated.calibration_windows(build) if calibrates else None
        compress = run.job(jobs.compress.compress, "NNCF", f"Compressing to {target.quant}")
        compress(unquantized, output, target, windows)

    def tools(self, build: Build) -> dict[str, str]:
        versions = {name: version(name) for name in conversion.TOOLS}
        return versions | {"transformers": conversion.transformers_version(build)}

    def check_layout(self, path: Path, findings: Findings) -> None:
        layout.check_layout(path, findings)

    def inventory(self, path: Path) -> list[TensorEntry]:
        main, *others = model_irs(path)
        return weights.inventory(read_graph(main)) + [
            tensor.model_copy(update={"name": f"{xml.stem}/{tensor.name}"})
            for xml in others
            for tensor in weights.inventory(read_graph(xml))
        ]

    def check_structure(self, path: Path, findings: Findings) -> None:
        stated = read_facts(self.name, path).shape.layers
        tensors = weights.inventory(read_graph(main_ir(path)))
        layers = {index[1] for t in tensors if (index := re.search(r"\.(\d+)\.", t.name))}
        if layers and len(layers) != stated:
            findings.fail(f"config.json has {stated} layers, and the IR has {len(layers)}")

    def stated_quants(self, path: Path) -> list[str]:
        return precision.stated_quants(path, read_graph(main_ir(path)))

    def check_precision(
        self, quant: str, ratio: float | None, tensors: list[TensorEntry], findings: Findings
    ) -> None:
        precision.check_precision(
            quant, ratio, [t for t in tensors if not is_vision_tensor(t.name)], findings
        )

    def check_against_source(self, path: Path, reference: Reference, findings: Findings) -> None:
        comparison.check_against_source(path, reference, findings)

    def samples(self, path: Path, info: ModelInfo) -> dict[str, list[float]]:
        return comparison.samples(read_graph(main_ir(path)), info)
