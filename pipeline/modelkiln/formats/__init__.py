"""The output formats. Each folder implements the contracts of `base.py` and `inspecting.py`."""

from modelkiln.formats.base import Backend
from modelkiln.formats.gguf import inspecting as gguf_files
from modelkiln.formats.gguf.backend import GgufBackend
from modelkiln.formats.inspecting import Inspector, RuntimeInfo
from modelkiln.formats.openvino import inspecting as ir_files
from modelkiln.formats.openvino.backend import OpenVinoBackend
from modelkiln_serve.model.settings import Format

BACKENDS: dict[Format, Backend] = {"openvino": OpenVinoBackend(), "gguf": GgufBackend()}
INSPECTORS: dict[Format, Inspector] = {"openvino": ir_files.INSPECTOR, "gguf": gguf_files.INSPECTOR}
RUNTIMES: dict[Format, RuntimeInfo] = {"openvino": ir_files.RUNTIME, "gguf": gguf_files.RUNTIME}
