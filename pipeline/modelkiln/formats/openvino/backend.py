"""Makes OpenVINO IRs, with optimum-intel and NNCF."""

import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from modelkiln.formats.base import Backend, Build, Converted, StockMethod
from modelkiln.formats.openvino import conversion, jobs, options
from modelkiln.quantize.inputs import WeightFiles, Windows
from modelkiln.recipe.model import Target
from modelkiln.recipe.openvino import QUANTS
from modelkiln.source.normalise import is_known
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.stages import transformers_versions
from modelkiln.stages.run import Run
from modelkiln_serve.model.files import model_irs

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
    "gemma4_unified",
    "qwen3_5",
    "qwen3_5_moe",
}


# The exporter takes these, and this is what it makes of them.
_UNSERVABLE = {
    "gpt_neox_japanese": "no fused attention, so it could not be batched",
    "xglm": "no fused attention, so it could not be batched",
    "zamba2": "a graph that OpenVINO GenAI cannot decode with",
} | dict.fromkeys(
    ("blenderbot", "blenderbot-small", "marian", "pegasus"),
    "no input for positions, so GenAI's batching would give wrong replies",
)


class OpenVinoBackend(Backend):
    name = "openvino"
    quants = QUANTS
    eight_bit_quant = "int8"
    writer = staticmethod(jobs.writer.OpenVinoWriter)
    resolve_defaults = staticmethod(options.resolve_defaults)
    estimate_bytes = staticmethod(options.estimate_bytes)
    scratch_bytes = staticmethod(options.scratch_bytes)
    converter_identity = staticmethod(conversion.identity)
    transformers_version = staticmethod(conversion.transformers_version)

    def unsupported_reason(self, source: Source, info: ModelInfo, run: Run) -> str | None:
        kind, exporter = source.config["model_type"], f"optimum-intel {version('optimum-intel')}"
        if info.task == "vision" and kind not in _GENAI_VISION_TYPES:
            return (
                f"OpenVINO GenAI {version('openvino-genai')} cannot serve a {kind!r} vision model"
            )
        if kind in _UNSERVABLE and info.is_decoder:
            return f"{exporter} gives {kind!r} {_UNSERVABLE[kind]}"
        if not (bounds := conversion.transformers_range(source, info, run)):
            return f"{exporter} does not support the model type {kind!r} for {info.task}"
        own = source.normalised.transformers
        if not (release := transformers_versions.suitable_version(bounds[0], bounds[1], own)):
            return (
                f"{exporter} converts {kind!r} only with transformers {bounds[0] or 'any'} to "
                f"{bounds[1] or 'any'}, and modelkiln has {version('transformers')} and "
                f"{', '.join(transformers_versions.PINNED)}"
            )
        if not source.runs_own_code and not is_known(kind, release, run):
            return (
                f"{exporter} converts {kind!r} only with transformers {release}, where the model "
                "needs its own code (source.trust_remote_code)"
            )
        return None

    def convert(self, build: Build) -> Converted:
        return conversion.converted(build)

    def best_stock_method(self, target: Target, info: ModelInfo) -> StockMethod:
        return "nncf" if target.quant == "int4" and info.is_text_decoder else "stock"

    def prepare(self, build: Build, converted: Path) -> WeightFiles:
        (main, *others), target = model_irs(converted), build.target
        to_compress = [] if target.quant == "fp16" else others
        left_out = shutil.ignore_patterns(".*", *(f"{xml.stem}.*" for xml in (main, *to_compress)))
        shutil.copytree(converted, build.folder, ignore=left_out, dirs_exist_ok=True)
        # A vision tower suffers more from 4 bits than it saves.
        int8 = target.model_copy(update={"quant": "int8"})
        for xml in to_compress:
            label = f"Compressing {xml.stem} to int8"
            build.run.job(jobs.compress.compress, "NNCF", label)(
                xml, build.folder / xml.name, int8, None
            )
        beside = sum((build.folder / xml.name).with_suffix(".bin").stat().st_size for xml in others)
        keeps_mxfp4 = self.keeps_mxfp4(target, build.source.info)
        return WeightFiles(main, build.folder / main.name, target, beside, keeps_mxfp4)

    def calibrate_stock(self, build: Build, files: WeightFiles, windows: Windows) -> WeightFiles:
        target = files.target
        if not (target.awq or target.scale_estimation):
            target = target.model_copy(update={"awq": True, "scale_estimation": True})
        return replace(files, target=target, windows=windows)

    def quantize(self, build: Build, files: WeightFiles) -> None:
        source, output, target = files.unquantized, files.output, files.target
        if target.quant == "fp16":
            for suffix in (".xml", ".bin"):
                shutil.copyfile(source.with_suffix(suffix), output.with_suffix(suffix))
            return
        compress = build.run.job(jobs.compress.compress, "NNCF", f"Compressing to {target.quant}")
        compress(source, output, target, files.windows, files.keeps_mxfp4, files.fits_memory)

    def tools(self, build: Build) -> dict[str, str]:
        versions = {name: version(name) for name in conversion.TOOLS}
        release = self.transformers_version(build.source, build.source.info, build.run)
        return versions | {"transformers": release}
