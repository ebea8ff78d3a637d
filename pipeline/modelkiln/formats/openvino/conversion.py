"""Converts a source to an unquantized IR, as a cached stage that its variants share."""

import shutil
from pathlib import Path
from typing import Any

from modelkiln.formats.base import Build, Converted
from modelkiln.formats.openvino import jobs
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.source.saved_settings import with_older_keys
from modelkiln.source.small_files import linked_copy
from modelkiln.source.stages import encoder_steps
from modelkiln.stages import transformers_versions
from modelkiln.stages.cache import installed
from modelkiln.stages.run import Run
from modelkiln_serve.model.encoder_steps import STEPS_FILE
from modelkiln_serve.model.files import IR_FILE

TOOLS = ("optimum-intel", "nncf", "openvino", "openvino-tokenizers", "openvino-genai", "torch")


def identity() -> object:
    return installed(*TOOLS, "optimum", "optimum-onnx", "transformers", "tokenizers", "numpy")


def transformers_range(source: Source, info: ModelInfo, run: Run) -> list[str | None] | None:
    kind = "granite" if _is_plain_granite(source.config) else source.config["model_type"]
    question = kind, info.task_config.backbone, source.runs_own_code
    ask = run.job(jobs.export_configs.transformers_range, "optimum-intel")
    bounds: list[str | None] | None = run.cached_json(
        (question, identity()), lambda: ask(*question)
    )
    return bounds


def transformers_version(source: Source, info: ModelInfo, run: Run) -> str:
    oldest, newest = transformers_range(source, info, run) or [None, None]
    own = source.normalised.transformers
    return transformers_versions.suitable_version(oldest, newest, own) or own


def converted(build: Build) -> Converted:
    """Converts the source to IRs of floats, with their tokenizer and configs."""
    fp16 = build.target.quant == "fp16"

    def fill(folder: Path) -> None:
        with build.run.step("Converting to OpenVINO IR"):
            if build.source.info.is_text_decoder:
                # A relabelled copy may be what is traced, so its configs are left behind.
                _trace(build, traced := build.scratch / "traced", fp16)
                for file in traced.glob("openvino_model.*"):
                    shutil.move(file, folder)
            else:
                _trace(build, folder, fp16)
            _export_tokenizer(build, folder)
            if steps := encoder_steps(build.source, build.run):
                (folder / STEPS_FILE).write_bytes(steps.model_dump_json().encode())

    return build.conversion((fp16, identity()), IR_FILE, fill)


def _is_plain_granite(config: dict[str, Any]) -> bool:
    return (
        config["model_type"] == "granitemoehybrid"
        and set(config.get("layer_types") or ["mamba"]) <= {"attention", "full_attention"}
        and config.get("num_local_experts") == 0
        and config.get("position_embedding_type") == "rope"
    )


def _trace(build: Build, output: Path, fp16: bool) -> None:
    source, folder = build.source, build.source.folder
    release = transformers_version(source, source.info, build.run)
    config = with_older_keys(source.config) if release.startswith("4.") else source.config
    if _is_plain_granite(config):
        write = build.run.job(jobs.plain_granite.write_as_plain, "relabelling the checkpoint")
        write(source.folder, config, folder := build.scratch / "granite")
    elif release.startswith("4."):
        folder = linked_copy(folder, build.scratch, {"config.json": config})
    paths = transformers_versions.module_paths(release)
    trace = build.run.job(jobs.exporter.trace, "optimum-intel", paths=paths)
    trace(folder, output, source.info, source.trust_remote_code, fp16)


def _export_tokenizer(build: Build, output: Path) -> None:
    source, paths = build.source, build.source.paths
    write = build.run.job(jobs.exporter.export_tokenizer_and_configs, "optimum-intel", paths=paths)
    write(source.folder, output, build.source.info, source.trust_remote_code)
