"""Writes an Ollama Modelfile."""

import re
import shlex
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.common.markdown import code_block
from modelkiln.repository.consumers.base import Consumer
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.model.gguf_header import gguf_parts
from modelkiln_serve.model.manifest import Manifest

MODELFILE = "Modelfile"
_SAMPLING_NAMES = {"repetition_penalty": "repeat_penalty"}
# Ollama has no setting of this kind for one model.
_NARROW_CACHE = (
    "For an 8-bit KV cache, start Ollama with OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q8_0."
)

_OWN_GPU = f"Remove `num_gpu` from the {MODELFILE} to let Ollama fit the model to your own GPU."
# `num_gpu` is llama.cpp's count of layers, and setting it switches off Ollama's own fitting.
_EXPERTS_ON_THE_CPU = (
    "It was proven with experts on the CPU. Ollama has no setting for that, so it fits the model "
    "to the GPU itself."
)


def _num_gpu(manifest: Manifest) -> int | None:
    return None if manifest.serving.cpu_expert_layers else manifest.serving.gpu_layers


def render_modelfile(manifest: Manifest) -> bytes:
    serving = manifest.serving
    parameters: dict[str, float] = {"num_ctx": serving.context}
    if serving.max_tokens:
        parameters["num_predict"] = serving.max_tokens
    if layers := _num_gpu(manifest):
        parameters["num_gpu"] = layers
    parameters |= {_SAMPLING_NAMES.get(key, key): value for key, value in serving.sampling.items()}
    lines = [
        # A TEMPLATE is Go, not Jinja, and a REQUIRES line would stop older releases outright.
        "# Written by modelkiln. Ollama 0.30 and later render the GGUF's own chat template.",
        *([f"# {_NARROW_CACHE}"] if serving.kv_cache == "q8" else []),
        *([f"# {_EXPERTS_ON_THE_CPU}"] if serving.cpu_expert_layers else []),
        *(f"FROM ./{part.name}" for part in gguf_parts(Path(manifest.entrypoint))),
        *([f"FROM ./{manifest.projector}"] if manifest.projector else []),
        *(f"PARAMETER {key} {value:.10g}" for key, value in parameters.items()),
    ]
    return ("\n".join(lines) + "\n").encode()


def ollama_name(manifest: Manifest) -> str:
    """Returns the served name, within the alphabet and length that Ollama allows for each part."""
    parts = [*manifest.name.split("/"), manifest.variant]
    *owner, model, tag = (re.sub(r"[^A-Za-z0-9_.-]", "_", part)[:80] for part in parts)
    return "/".join([*(part.replace(".", "_") for part in owner), f"{model}:{tag}"])


class Ollama(Consumer):
    name = "Ollama"
    format = "gguf"

    def names(self, manifest: Manifest, holds_plain_name: bool) -> list[str]:
        return [ollama_name(manifest)]

    def repository_command(self, manifest: Manifest, root: Path) -> str:
        modelfile = root / manifest.location / MODELFILE
        return shlex.join(["ollama", "create", ollama_name(manifest), "-f", str(modelfile)])

    def card_blocks(self, manifest: Manifest) -> list[str]:
        name = ollama_name(manifest)
        return [
            "With Ollama; releases before 0.30 may put a chat template of their own in its place:",
            code_block(f"ollama create {name} -f {MODELFILE}\nollama run {name}", "sh"),
            *([_NARROW_CACHE] if manifest.serving.kv_cache == "q8" else []),
            *([_OWN_GPU] if _num_gpu(manifest) else []),
        ]

    def artifact_files(self, manifest: Manifest) -> dict[str, bytes]:
        return {MODELFILE: render_modelfile(manifest)}

    def check_artifact_files(self, folder: Path, manifest: Manifest, findings: Findings) -> None:
        lines = [line.split() for line in read_text(folder / MODELFILE).splitlines()]
        named = [" ".join(words[1:]) for words in lines if words and words[0].upper() == "FROM"]
        # Ollama takes a path that does not exist for the name of a model to download.
        for file in (name for name in named if not (folder / name).is_file()):
            findings.fail(f"the {MODELFILE} points at {file}, which does not exist")
        projectors = [folder / manifest.projector] if manifest.projector else []
        for part in gguf_parts(folder / manifest.entrypoint) + projectors:
            if part not in (folder / name for name in named):
                findings.fail(f"the {MODELFILE} has no FROM line for {part.name}")
        for key, value in (("num_ctx", manifest.serving.context), ("num_gpu", _num_gpu(manifest))):
            if value and ["PARAMETER", key, str(value)] not in lines:
                findings.fail(f"the {MODELFILE} does not set {key} {value}")
