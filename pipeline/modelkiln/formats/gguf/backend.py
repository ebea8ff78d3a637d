"""The GGUF format."""

import shutil
from importlib.metadata import version
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.common.gguf_types import FILE_TYPES, FLOAT_TYPES, bits_of
from modelkiln.formats import calibrated
from modelkiln.formats.base import IMATRIX_FILE, Backend, Build, RuntimeJobs
from modelkiln.formats.calibrated import check_model_calibrates
from modelkiln.formats.gguf import comparison, jobs, options, precision, toolchain
from modelkiln.quantize.inputs import Rewrite
from modelkiln.recipe.gguf import computes_imatrix
from modelkiln.recipe.keys import AUTO
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo, Reference
from modelkiln.source.resolve import Source
from modelkiln.stages.cache import installed
from modelkiln.stages.run import Run
from modelkiln_serve.model.files import PROJECTOR_PREFIX, projector_of, read_facts
from modelkiln_serve.model.gguf_header import read_gguf
from modelkiln_serve.model.manifest import TensorEntry

_CONVERTER = "llama.cpp's converter"
_UNQUANTIZED = "floats.gguf"


def _imatrix(build: Build, unquantized: Path) -> Path | None:
    target, path = build.target, build.extras / IMATRIX_FILE
    if not computes_imatrix(target):
        return target.imatrix if isinstance(target.imatrix, Path) else None
    windows = calibrated.calibration_windows(build)
    compute = build.run.job(
        jobs.compute_imatrix.compute, "calibrating", "Computing an importance matrix"
    )
    compute(calibrated.calibration_of(build), windows, unquantized, path)
    return path


class GgufBackend(Backend):
    name = "gguf"
    runtime_packages = ("llama-cpp-python",)
    holds_its_output = False
    runtime_jobs = RuntimeJobs(
        jobs.inspection.inspect, jobs.inspection.describe_runtime, jobs.logits.window_logits
    )

    def __init__(self) -> None:
        self.quants = {label: bits_of(kind.main) for label, kind in FILE_TYPES.items()}

    def resolve_defaults(self, target: Target, info: ModelInfo) -> Target:
        options.check_imatrix_files(target)
        check_model_calibrates(info, target.quant == AUTO or computes_imatrix(target))
        return target

    def unsupported_reason(self, source: Source, info: ModelInfo, run: Run) -> str | None:
        if info.task == "rerank":
            return (
                "a reranker converts to GGUF and then ranks wrongly, since its pooler and token "
                "types are lost"
            )

        def ask() -> object:
            self.prefetch(run)
            is_supported = run.job(jobs.converter.is_supported, _CONVERTER)
            return is_supported(toolchain.converter_folder(), source.folder, info.task == "vision")

        if run.cached_json((source.config, info.task, self.converter_identity()), ask):
            return None
        converter = f"llama.cpp's converter (llama-cpp-python {toolchain.converter_version()})"
        return f"{converter} does not support {info.architecture}"

    def estimate_bytes(self, target: Target, info: ModelInfo) -> int:
        if target.quant == AUTO:
            widest = options.estimate_bytes("Q8_0", info)
            return min(widest, target.max_size or widest)
        return options.estimate_bytes(target.quant, info)

    def prefetch(self, run: Run) -> None:
        with run.progress.stage("Getting llama.cpp's converter"):
            toolchain.converter_folder()

    def converter_identity(self) -> object:
        packages = installed("llama-cpp-python", "gguf", "torch", "transformers", "numpy")
        return packages, toolchain.checkout_files()

    def _converted(self, build: Build) -> Path:
        quant, source = build.target.quant, build.source
        kind = FILE_TYPES[quant].number if quant in FLOAT_TYPES else None

        def fill(folder: Path) -> None:
            build.run.job(jobs.converter.convert, _CONVERTER, "Converting to GGUF")(
                toolchain.converter_folder(),
                source.folder,
                folder / _UNQUANTIZED,
                build.info,
                file_type=kind,
                pre_tokenizer=build.target.pre_tokenizer,
            )

        inputs = kind, build.target.pre_tokenizer, self.converter_identity()
        return build.conversion(inputs, fill) / _UNQUANTIZED

    def build(self, build: Build) -> str:
        run, quant, model = build.run, build.target.quant, build.name.rpartition("/")[2]
        unquantized, output = self._converted(build), build.folder / f"{model}-{quant}.gguf"
        if quant in FLOAT_TYPES:
            shutil.copyfile(unquantized, output)
        else:
            self._quantize(build, unquantized, output)
        if build.info.task == "vision":
            projector = output.with_name(f"{PROJECTOR_PREFIX}-{model}-F16.gguf")
            convert = run.job(
                jobs.converter.convert_projector, _CONVERTER, "Converting the projector"
            )
            convert(toolchain.converter_folder(), build.source.folder, projector)
        if (limit := build.target.split_size) and output.stat().st_size > limit:
            first = run.job(jobs.split.split, "splitting", "Splitting", fresh=True)(output, limit)
            if first != output.name:
                output.unlink()
            return first
        return output.name

    def _quantize(self, build: Build, unquantized: Path, output: Path) -> None:
        run, target, imatrix = build.run, build.target, _imatrix(build, unquantized)
        if calibrated.solver_applies(build):
            rewrite = Rewrite(unquantized, output, target, imatrix)
            calibrated.quantize_accurately(
                build, rewrite, jobs.rewriter.GgufRewriter, self.runtime_jobs
            )
            return
        what, label = "llama.cpp's quantizer", f"Quantizing to {target.quant}"
        quantize = run.job(jobs.quantize.quantize, what, label, fresh=True)
        quantize(unquantized, output, FILE_TYPES[target.quant].number, imatrix)

    def tools(self, build: Build) -> dict[str, str]:
        versions = {name: version(name) for name in ("llama-cpp-python", "transformers", "torch")}
        return versions | {"llama.cpp converter": toolchain.converter_version()}

    def check_layout(self, path: Path, findings: Findings) -> None:
        header = read_gguf(path)
        if not header.tensors:
            findings.fail(f"{path.name} holds no tensors")
        if (projector := projector_of(path)) and not read_gguf(projector).tensors:
            findings.fail(f"the projector {projector.name} holds no tensors")
        if not projector and str(header.metadata.get("general.architecture")).endswith("vl"):
            findings.fail(f"it is a vision model, and no {PROJECTOR_PREFIX}*.gguf lies beside it")
        for key in ("general.architecture", "tokenizer.ggml.model", "tokenizer.ggml.tokens"):
            if key not in header.metadata:
                findings.fail(f"{path.name} has no {key} in its metadata")
        if (stated := header.metadata.get("split.tensors.count")) not in (
            None,
            len(header.tensors),
        ):
            findings.fail(f"its parts should hold {stated} tensors, and hold {len(header.tensors)}")

    def inventory(self, path: Path) -> list[TensorEntry]:
        files = filter(None, (path, read_facts(self.name, path).projector))
        tensors = (tensor for file in files for tensor in read_gguf(file).tensors)
        return [TensorEntry(name=t.name, shape=list(t.shape), dtype=t.type) for t in tensors]

    def check_structure(self, path: Path, findings: Findings) -> None:
        comparison.check_block_count(read_gguf(path), findings)

    def stated_quants(self, path: Path) -> list[str]:
        return precision.stated_quants(path)

    def check_precision(
        self, quant: str, ratio: float | None, tensors: list[TensorEntry], findings: Findings
    ) -> None:
        precision.check_precision(quant, tensors, findings)

    def check_against_source(self, path: Path, reference: Reference, findings: Findings) -> None:
        comparison.check_against_source(path, reference.info, findings)

    def samples(self, path: Path, info: ModelInfo) -> dict[str, list[float]]:
        return comparison.samples(path, info)
