"""Writes an Ollama Modelfile."""

from pathlib import Path

from serve.gguf_header import gguf_parts
from serve.manifest import Manifest

MODELFILE = "Modelfile"
_SAMPLING_NAMES = {"repetition_penalty": "repeat_penalty"}


def render_modelfile(manifest: Manifest) -> bytes:
    serving = manifest.serving
    parameters: dict[str, float] = {"num_ctx": serving.context}
    if serving.max_tokens:
        parameters["num_predict"] = serving.max_tokens
    parameters |= {_SAMPLING_NAMES.get(key, key): value for key, value in serving.sampling.items()}
    lines = [
        # A TEMPLATE is Go, not Jinja, and a REQUIRES line would stop older releases outright.
        "# Written by modelkiln. Ollama 0.30 and later render the GGUF's own chat template.",
        *(f"FROM ./{part.name}" for part in gguf_parts(Path(manifest.entrypoint))),
        *([f"FROM ./{manifest.projector}"] if manifest.projector else []),
        *(f"PARAMETER {key} {value:.10g}" for key, value in parameters.items()),
    ]
    return ("\n".join(lines) + "\n").encode()
