"""Implements the `Runtime` functions for GGUF models."""

import weakref
from pathlib import Path

import llama_cpp

from modelkiln_serve.engines.base import Engine, Tokenizer
from modelkiln_serve.engines.encoder import Encoder
from modelkiln_serve.engines.llamacpp.devices import (
    device_memory,
    list_devices,
    memory_limit,
    require_device,
    resolve_device,
)
from modelkiln_serve.engines.llamacpp.encoder import LlamaEncoder
from modelkiln_serve.engines.llamacpp.engine import LlamaEngine
from modelkiln_serve.engines.llamacpp.loading import load_model
from modelkiln_serve.engines.llamacpp.tokenizer import GgufTokenizer
from modelkiln_serve.engines.scoring import Scorer
from modelkiln_serve.model.spec import ModelSpec


def load_tokenizer(path: Path) -> Tokenizer:
    model = load_model(path, "CPU", vocab_only=True)
    tokenizer = GgufTokenizer(model)
    weakref.finalize(tokenizer, llama_cpp.llama_model_free, model)
    return tokenizer


def load_encoder(spec: ModelSpec, threads: int | None) -> Encoder:
    return LlamaEncoder(spec, threads)


def load_scorer(spec: ModelSpec) -> Scorer:
    # Text needs no projector.
    return LlamaEngine(spec.model_copy(update={"task": "chat"}), None)


def served_logprobs(spec: ModelSpec, tokens: list[int]) -> None:
    """Returns None, since replies take the same path as scores: the scorer is the engine itself."""


def load_engine(spec: ModelSpec, threads: int | None) -> Engine:
    return LlamaEngine(spec, threads)
