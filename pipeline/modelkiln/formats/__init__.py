"""The output formats: `base.py` is the contract, and each folder implements it."""

from modelkiln.formats.base import Backend
from modelkiln.formats.gguf.backend import GgufBackend
from modelkiln.formats.openvino.backend import OpenVinoBackend
from modelkiln_serve.model.settings import Format

BACKENDS: dict[Format, Backend] = {"openvino": OpenVinoBackend(), "gguf": GgufBackend()}
