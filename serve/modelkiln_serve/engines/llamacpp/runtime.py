"""The `Runtime` of GGUF models."""

import weakref
from pathlib import Path

import llama_cpp

from modelkiln_serve.engines.base import Engine, Vocabulary
from modelkiln_serve.engines.encoder import Encoder
from modelkiln_serve.engines.llamacpp.devices import device_memory, list_devices, require_device
from modelkiln_serve.engines.llamacpp.encoder import LlamaEncoder
from modelkiln_serve.engines.llamacpp.engine import LlamaEngine
from modelkiln_serve.engines.llamacpp.loading import load_model
from modelkiln_serve.engines.llamacpp.tokenizer import GgufVocabulary
from modelkiln_serve.model.spec import ModelSpec

__all__ = [
    "device_memory",
    "list_devices",
    "load_encoder",
    "load_engine",
    "load_vocabulary",
    "require_device",
]


def load_vocabulary(path: Path) -> Vocabulary:
    model = load_model(path, "CPU", vocab_only=True)
    vocabulary = GgufVocabulary(model)
    weakref.finalize(vocabulary, llama_cpp.llama_model_free, model)
    return vocabulary


def load_encoder(spec: ModelSpec, threads: int | None) -> Encoder:
    return LlamaEncoder(spec, threads)


def load_engine(spec: ModelSpec, threads: int | None) -> Engine:
    return LlamaEngine(spec, threads)
