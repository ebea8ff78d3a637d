"""The GGUF format."""

import shlex
import shutil
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cache import installed
from pipeline.formats.base import IMATRIX_FILE, Backend, Build, RuntimeJobs
from pipeline.formats.gguf import comparison, jobs, options, precision, toolchain
from pipeline.formats.gguf.types import FILE_TYPES, FLOAT_TYPES, bits_of
from pipeline.gates.findings import Findings
from pipeline.quantize import stages
from pipeline.quantize.inputs import AUTO, Rewrite
from pipeline.quantize.options import check_model_calibrates
from pipeline.repository.ollama import MODELFILE, render_modelfile
from pipeline.runs import Run
from pipeline.source.checkout import Source
from pipeline.source.reference import Blueprint, Reference
from serve.configs.llama_server import PRESETS_FILE
from serve.documents import read_text
from serve.engines.model_files import PROJECTOR_PREFIX, projector_of, read_facts
from serve.gguf_header import gguf_parts, read_gguf
from serve.manifest import Manifest, TensorEntry

if TYPE_CHECKING:
    from pipeline.recipe.model import Target

_CONVERTER = "llama.cpp's converter"
_FLOATS = "floats.gguf"


def _imatrix(build: Build, floats: Path) -> Path | None:
    target, path = build.target, build.extras / IMATRIX_FILE
    if not options.computes_imatrix(target):
        return target.imatrix if isinstance(target.imatrix, Path) else None
    windows = stages.calibration_windows(build)
    compute = build.run.job(
        jobs.importance.compute, "calibrating", "Computing an importance matrix"
    )
    compute(stages.calibration_of(build), windows, floats, path)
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

    def quant_named(self, text: str) -> str | None:
        return options.quant_named(text)

    def check_target(self, target: "Target") -> None:
        options.check_target(target)

    def fit_to_model(self, target: "Target", blueprint: Blueprint) -> "Target":
        options.check_imatrix_files(target)
        check_model_calibrates(blueprint, target.quant == AUTO or options.computes_imatrix(target))
        return target

    def refusal(self, source: Source, blueprint: Blueprint, run: Run) -> str | None:
        if blueprint.task == "rerank":
            return (
                "a reranker converts to GGUF and then ranks wrongly, since its pooler and token "
                "types are lost"
            )

        def ask() -> object:
            self.prefetch(run)
            is_supported = run.job(jobs.convert.is_supported, _CONVERTER)
            return is_supported(
                toolchain.converter_folder(), source.folder, blueprint.task == "vision"
            )

        if run.answer((source.config, blueprint.task, self.converter_identity()), ask):
            return None
        converter = f"llama.cpp's converter (llama-cpp-python {toolchain.converter_version()})"
        return f"{converter} does not support {blueprint.architecture}"

    def estimate_bytes(self, target: "Target", blueprint: Blueprint) -> int:
        if target.quant == AUTO:
            widest = options.estimate_bytes("Q8_0", blueprint)
            return min(widest, target.max_size or widest)
        return options.estimate_bytes(target.quant, blueprint)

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
            build.run.job(jobs.convert.convert, _CONVERTER, "Converting to GGUF")(
                toolchain.converter_folder(),
                source.folder,
                folder / _FLOATS,
                build.blueprint,
                file_type=kind,
                pre_tokenizer=build.target.pre_tokenizer,
            )

        inputs = kind, build.target.pre_tokenizer, self.converter_identity()
        return build.conversion(inputs, fill) / _FLOATS

    def build(self, build: Build) -> str:
        run, quant, model = build.run, build.target.quant, build.name.rpartition("/")[2]
        floats, output = self._converted(build), build.folder / f"{model}-{quant}.gguf"
        if quant in FLOAT_TYPES:
            shutil.copyfile(floats, output)
        else:
            self._quantize(build, floats, output)
        if build.blueprint.task == "vision":
            projector = output.with_name(f"{PROJECTOR_PREFIX}-{model}-F16.gguf")
            convert = run.job(
                jobs.convert.convert_projector, _CONVERTER, "Converting the projector"
            )
            convert(toolchain.converter_folder(), build.source.folder, projector)
        if (limit := build.target.split_size) and output.stat().st_size > limit:
            first = run.job(jobs.split.split, "splitting", "Splitting", fresh=True)(output, limit)
            if first != output.name:
                output.unlink()
            return first
        return output.name

    def _quantize(self, build: Build, floats: Path, output: Path) -> None:
        run, target, imatrix = build.run, build.target, _imatrix(build, floats)
        if stages.solver_applies(build):
            rewrite = Rewrite(floats, output, target, imatrix)
            stages.quantize_accurately(
                build, rewrite, jobs.rewriter.GgufRewriter, self.runtime_jobs
            )
            return
        what, label = "llama.cpp's quantizer", f"Quantizing to {target.quant}"
        quantize = run.job(jobs.quantize.quantize, what, label, fresh=True)
        quantize(floats, output, FILE_TYPES[target.quant].number, imatrix)

    def tools(self, build: Build) -> dict[str, str]:
        versions = {name: version(name) for name in ("llama-cpp-python", "transformers", "torch")}
        return versions | {"llama.cpp converter": toolchain.converter_version()}

    def serving_files(self, manifest: Manifest) -> dict[str, bytes]:
        return {MODELFILE: render_modelfile(manifest)}

    def server_commands(self, manifest: Manifest, root: Path) -> dict[str, str]:
        modelfile = root / manifest.name / manifest.variant / MODELFILE
        presets = f"llama-server --models-preset {PRESETS_FILE} --port 8000"
        return {
            "llama-server": f"cd {shlex.quote(str(root))} && {presets}",
            "Ollama": shlex.join(["ollama", "create", manifest.served_name, "-f", str(modelfile)]),
        }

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

    def check_serving_files(self, folder: Path, manifest: Manifest, findings: Findings) -> None:
        lines = [line.split() for line in read_text(folder / MODELFILE).splitlines()]
        named = [" ".join(words[1:]) for words in lines if words and words[0].upper() == "FROM"]
        # Ollama takes a path that does not exist for the name of a model to download.
        for file in (name for name in named if not (folder / name).is_file()):
            findings.fail(f"the {MODELFILE} points at {file}, which does not exist")
        projectors = [folder / manifest.projector] if manifest.projector else []
        for part in gguf_parts(folder / manifest.entrypoint) + projectors:
            if part not in (folder / name for name in named):
                findings.fail(f"the {MODELFILE} has no FROM line for {part.name}")
        if ["PARAMETER", "num_ctx", str(manifest.serving.context)] not in lines:
            findings.fail(f"the {MODELFILE} does not set num_ctx {manifest.serving.context}")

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
        comparison.check_against_source(path, reference.blueprint, findings)

    def samples(self, path: Path, blueprint: Blueprint) -> dict[str, list[float]]:
        return comparison.samples(path, blueprint)


BACKEND = GgufBackend()
