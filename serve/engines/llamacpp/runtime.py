"""The `Runtime` of GGUF models."""

import weakref
from pathlib import Path

import llama_cpp

from serve.engines.base import Engine, Vocabulary
from serve.engines.encoder import Encoder
from serve.engines.llamacpp.devices import device_memory, list_devices, require_device
from serve.engines.llamacpp.encoder import LlamaEncoder
from serve.engines.llamacpp.engine import LlamaEngine
from serve.engines.llamacpp.loading import load_model
from serve.engines.llamacpp.vocabulary import GgufVocabulary
from serve.spec import ModelSpec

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
