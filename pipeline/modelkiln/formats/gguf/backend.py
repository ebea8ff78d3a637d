"""Makes GGUF files, with llama.cpp's converter and quantizer."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from modelkiln.common.gguf_types import FILE_TYPES, FLOAT_TYPES, bits_of
from modelkiln.formats.base import Backend, Build, Converted, StockMethod
from modelkiln.formats.gguf import jobs, options, speed, toolchain
from modelkiln.formats.gguf.norms import has_rescaled_norms
from modelkiln.quantize.inputs import WeightFiles, Windows
from modelkiln.recipe.keys import AUTO
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.source.sentence_files import leaves_prompt_unpooled
from modelkiln.source.stages import encoder_steps
from modelkiln.stages.cache import installed
from modelkiln.stages.run import Run
from modelkiln_serve.model.files import PROJECTOR_PREFIX
from modelkiln_serve.model.manifest import ContextLimit

_CONVERTER = "llama.cpp's converter"
_UNQUANTIZED, _IMATRIX = "floats.gguf", "imatrix.gguf"
# The converter lists these, and reads other tensors than transformers saves.
_FIRST_RELEASES_ONLY = {"bitnet": "BitNet", "deepseek_v4": "DeepSeek V4"}


class GgufBackend(Backend):
    name = "gguf"
    eight_bit_quant = "Q8_0"
    writer = staticmethod(jobs.writer.GgufWriter)
    quants: Mapping[str, float] = {label: bits_of(kind.main) for label, kind in FILE_TYPES.items()}

    def resolve_defaults(self, target: Target, info: ModelInfo) -> Target:
        options.check_imatrix_files(target)
        return target

    def unsupported_reason(self, source: Source, info: ModelInfo, run: Run) -> str | None:
        if leaves_prompt_unpooled(source.folder):
            return (
                "llama.cpp pools every token, and this model leaves its prompt out (include_prompt)"
            )
        if info.task_config.backbone == "rerank":
            return (
                "a reranker converts to GGUF and then ranks wrongly, since its pooler and token "
                "types are lost"
            )

        if family := _FIRST_RELEASES_ONLY.get(source.config["model_type"]):
            return f"{_CONVERTER} takes only the first {family} releases' own names for tensors"

        def ask() -> object:
            self.prefetch(run)
            is_supported = run.job(jobs.converter.is_supported, _CONVERTER, paths=source.paths)
            return is_supported(toolchain.converter_folder(), source.folder, info.task == "vision")

        if run.cached_json((source.config, info.task, self.converter_identity()), ask):
            return None
        converter = f"llama.cpp's converter (llama-cpp-python {toolchain.converter_version()})"
        return f"{converter} does not support {info.architecture}"

    def best_stock_method(self, target: Target, info: ModelInfo) -> StockMethod:
        return "imatrix"

    def estimate_bytes(self, target: Target, info: ModelInfo) -> int:
        if target.quant == AUTO:
            widest = options.estimate_bytes("Q8_0", info, self.keeps_mxfp4(target, info))
            return min(widest, target.max_size or widest)
        return options.estimate_bytes(target.quant, info, self.keeps_mxfp4(target, info))

    def prefetch(self, run: Run) -> None:
        with run.step("Getting llama.cpp's converter"):
            toolchain.converter_folder()

    def converter_identity(self) -> object:
        packages = installed("llama-cpp-python", "gguf", "torch", "transformers", "numpy")
        return packages, toolchain.checkout_files()

    def convert(self, build: Build) -> Converted:
        quant, source = build.target.quant, build.source
        kind = FILE_TYPES[quant].number if quant in FLOAT_TYPES else None

        def fill(folder: Path) -> None:
            build.run.job(
                jobs.converter.convert, _CONVERTER, "Converting to GGUF", paths=source.paths
            )(
                toolchain.converter_folder(),
                source.folder,
                folder / _UNQUANTIZED,
                build.source.info,
                file_type=kind,
                pre_tokenizer=build.target.pre_tokenizer,
                steps=encoder_steps(source, build.run),
            )

        inputs = kind, build.target.pre_tokenizer, self.converter_identity()
        return build.conversion(inputs, _UNQUANTIZED, fill)

    def prepare(self, build: Build, converted: Path) -> WeightFiles:
        source, target, model = build.source, build.target, build.name.rpartition("/")[2]
        projector = build.folder / f"{PROJECTOR_PREFIX}-{model}-F16.gguf"
        if source.info.task == "vision":
            names = _CONVERTER, "Converting the projector"
            convert = build.run.job(jobs.converter.convert_projector, *names, paths=source.paths)
            convert(toolchain.converter_folder(), source.folder, projector)
        return WeightFiles(
            converted / _UNQUANTIZED,
            build.folder / f"{model}-{target.quant}.gguf",
            target,
            beside_bytes=projector.stat().st_size if projector.exists() else 0,
            keeps_mxfp4=self.keeps_mxfp4(target, source.info),
            importance=target.imatrix if isinstance(target.imatrix, Path) else None,
        )

    def calibrate_stock(self, build: Build, files: WeightFiles, windows: Windows) -> WeightFiles:
        names, source = ("calibrating", "Computing an importance matrix"), build.source
        compute = build.run.job(jobs.compute_imatrix.compute, *names, paths=source.paths)
        spec, text = source.spec(build.run), build.target.calibration.text
        dataset = text.name if text else "built-in and sampled text"

        def fill(folder: Path) -> None:
            compute(spec, windows, dataset, files.unquantized, folder / _IMATRIX)

        tools = self.converter_identity(), spec.compute.device
        stage = build.run.stage("imatrix", (source.identity, windows, dataset, tools), fill)
        return replace(files, importance=stage.folder / _IMATRIX)

    def quantize(self, build: Build, files: WeightFiles) -> None:
        if (quant := files.target.quant) in FLOAT_TYPES:
            shutil.copyfile(files.unquantized, files.output)
            return
        names = "llama.cpp's quantizer", f"Quantizing to {quant}"
        build.run.job(jobs.quantize.quantize, *names, fresh=True)(
            files.unquantized,
            files.output,
            FILE_TYPES[quant].number,
            files.importance,
            keeps_mxfp4=files.keeps_mxfp4,
        )

    def finish(self, build: Build, files: WeightFiles) -> str:
        output, limit = files.output, build.target.split_size
        if not limit or output.stat().st_size <= limit:
            return output.name
        first = build.run.job(jobs.split.split, "splitting", "Splitting", fresh=True)(output, limit)
        if first != output.name:
            output.unlink()
        return first

    def context_limit(self, info: ModelInfo, path: Path, run: Run) -> ContextLimit | None:
        if not (window := info.sliding_window):
            return None
        if run.job(jobs.runtime.sliding_window, "llama.cpp", fresh=True)(path):
            return None
        reason = f"llama.cpp ignores this model's sliding window of {window} tokens"
        return ContextLimit(tokens=window, reason=reason)

    def solver_note(self, files: WeightFiles, /) -> str:
        notes = []
        if files.target.quant == AUTO and (time := speed.relative_step_time(files.output)):
            notes.append(
                f"Its matrices should take {time:.2f}x as long as Q4_0's in a batched step on x86."
            )
        if has_rescaled_norms(files.unquantized, files.output):
            notes.append("Its norms are rescaled, so do not load a LoRA adapter on top of it.")
        return " ".join(notes)

    def tools(self, build: Build) -> dict[str, str]:
        versions = {name: version(name) for name in ("llama-cpp-python", "torch")}
        versions["transformers"] = build.source.normalised.transformers
        return versions | {"llama.cpp converter": toolchain.converter_version()}
