"""The `Runtime` of OpenVINO models."""

from pathlib import Path

from serve.engines.base import Engine, Vocabulary
from serve.engines.encoder import Encoder
from serve.engines.openvino.batching import BatchingEngine
from serve.engines.openvino.devices import device_memory, list_devices, require_device
from serve.engines.openvino.encoder import EncodeOnlyVocabulary, IrEncoder
from serve.engines.openvino.sequential import SequentialEngine
from serve.engines.openvino.vocabulary import IrVocabulary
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
    can_decode = (path / "openvino_detokenizer.xml").is_file()
    return IrVocabulary(path) if can_decode else EncodeOnlyVocabulary(path)


def load_encoder(spec: ModelSpec, threads: int | None) -> Encoder:
    return IrEncoder(spec, threads)


def load_engine(spec: ModelSpec, threads: int | None) -> Engine:
    if spec.task == "vision":
        from serve.engines.openvino.vision import VisionEngine

        return VisionEngine(spec, threads)
    if spec.device.startswith("NPU"):
        return SequentialEngine(spec)
    return BatchingEngine(spec, threads)
