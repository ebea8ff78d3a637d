"""What each engine holds in memory. The constants are measured by benchmarks/memory.py."""

from typing import Protocol

from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.shape import ModelShape

_MB = 10**6


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


class Footprint(Protocol):
    def token_bytes(self, shape: ModelShape, device: str) -> int:
        """KV bytes for one token in one layer."""

    def cache_slots(self, shape: ModelShape, context: int) -> int:
        """Token slots, summed over the layers, that one request of `context` tokens takes."""

    def working_bytes(self, shape: ModelShape, weights: int, context: int, parallel: int) -> int:
        """The processes themselves, scratch buffers, and weights repacked for the device."""


class LlamaCppFootprint:
    _BATCH = 512

    def token_bytes(self, shape: ModelShape, device: str) -> int:
        return 2 * shape.kv_heads * shape.head_dim * 2

    def cache_slots(self, shape: ModelShape, context: int) -> int:
        full = _rounded_up(context, 256)
        windowed = min(full, _rounded_up(shape.window + self._BATCH, 256))
        return (shape.layers - shape.window_layers) * full + shape.window_layers * windowed

    def working_bytes(self, shape: ModelShape, weights: int, context: int, parallel: int) -> int:
        activations = self._BATCH * 4 * (3 * shape.feed_forward + 4 * shape.hidden + context)
        return 155 * _MB + activations + 8 * shape.vocabulary * parallel


class OpenVinoFootprint:
    _BATCH = 256

    def token_bytes(self, shape: ModelShape, device: str) -> int:
        if device != "CPU" or not shape.narrow_cache:
            return 2 * shape.kv_heads * shape.head_dim * 2
        # u8, with 8 bytes of scale and zero point per 32 tokens of a key channel and per value.
        return shape.kv_heads * (shape.head_dim * 40 // 32 + shape.head_dim + 8)

    def cache_slots(self, shape: ModelShape, context: int) -> int:
        # Paged attention keeps the blocks that have slid out of a window.
        return shape.layers * _rounded_up(context, 32)

    def working_bytes(self, shape: ModelShape, weights: int, context: int, parallel: int) -> int:
        activations = self._BATCH * 4 * (3 * shape.feed_forward + 4 * shape.hidden)
        graph = 228 * _MB + shape.layers * 5 * _MB // 4
        repacked = weights * 117 // 100
        return graph + repacked + activations + 8 * shape.vocabulary * parallel


FOOTPRINTS: dict[Format, Footprint] = {"gguf": LlamaCppFootprint(), "openvino": OpenVinoFootprint()}
