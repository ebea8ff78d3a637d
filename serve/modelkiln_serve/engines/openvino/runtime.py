"""Implements `Runtime` for OpenVINO models."""

from pathlib import Path

from modelkiln_serve.engines.base import Engine, Tokenizer
from modelkiln_serve.engines.encoder import Encoder
from modelkiln_serve.engines.openvino.batching import BatchingEngine, batched_logprobs
from modelkiln_serve.engines.openvino.devices import (
    device_memory,
    list_devices,
    memory_limit,
    require_device,
    resolve_device,
)
from modelkiln_serve.engines.openvino.encoder import EncodeOnlyTokenizer, IrEncoder
from modelkiln_serve.engines.openvino.graph import DecoderGraph
from modelkiln_serve.engines.openvino.sequential import SequentialEngine
from modelkiln_serve.engines.openvino.tokenizer import IrTokenizer
from modelkiln_serve.engines.scoring import Scorer
from modelkiln_serve.engines.support import require_support, why_sequential
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.spec import ModelSpec


def load_tokenizer(path: Path) -> Tokenizer:
    can_decode = (path / "openvino_detokenizer.xml").is_file()
    return IrTokenizer(path) if can_decode else EncodeOnlyTokenizer(path)


def load_encoder(spec: ModelSpec, threads: int | None) -> Encoder:
    return IrEncoder(spec, threads)


def load_scorer(spec: ModelSpec) -> Scorer:
    return DecoderGraph(spec, None)


def served_logprobs(spec: ModelSpec, tokens: list[int]) -> list[float] | None:
    # GenAI takes a vision model's prompt only as text, and does not score it.
    is_sequential = why_sequential(spec.format, spec.device, spec.task, spec.serving.state)
    return None if is_sequential or spec.task == "vision" else batched_logprobs(spec, tokens)


def load_engine(spec: ModelSpec, threads: int | None) -> Engine:
    require_support(spec.format, spec.device, spec.task)
    if spec.task == "vision":
        from modelkiln_serve.engines.openvino.vision import VisionEngine

        return VisionEngine(spec, threads)
    if why_sequential(spec.format, spec.device, spec.task, spec.serving.state):
        return SequentialEngine(spec, threads)
    return BatchingEngine(spec, threads)
