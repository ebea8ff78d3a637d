"""Counts what each engine holds in memory. benchmarks/memory.py measures the constants."""

from typing import Protocol

from modelkiln_serve.engines.llamacpp.drafting import MAX_DRAFT
from modelkiln_serve.model.caches import KvLayer
from modelkiln_serve.model.settings import Format
from modelkiln_serve.model.shape import ModelShape

_MB = 10**6


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


class Footprint(Protocol):
    """The formulas for one engine's memory, from which `MemoryEstimate` adds up a model's."""

    def token_bytes(self, layer: KvLayer, narrow: bool) -> int:
        """Returns one token's KV bytes in one layer, in 16 bits or, if `narrow`, in 8."""

    def cache_slots(self, window: int, context: int) -> int:
        """Returns the tokens that a request takes in a layer with this sliding window, or none."""

    def state_bytes(self, shape: ModelShape, context: int) -> int:
        """Returns the bytes of one request's recurrent state."""

    def working_bytes(self, shape: ModelShape, weights: int, context: int, parallel: int) -> int:
        """Returns the bytes of the processes, their scratch buffers and any repacked weights."""


class LlamaCppFootprint:
    _BATCH = 512

    def token_bytes(self, layer: KvLayer, narrow: bool) -> int:
        values = layer.latent or layer.heads * (layer.key + layer.value)
        return values * 34 // 32 if narrow else values * 2

    def cache_slots(self, window: int, context: int) -> int:
        return _rounded_up(min(context, window + self._BATCH) if window else context, 256)

    def state_bytes(self, shape: ModelShape, context: int) -> int:
        return 4 * shape.caches.state

    def working_bytes(self, shape: ModelShape, weights: int, context: int, parallel: int) -> int:
        activations = self._BATCH * 4 * (3 * shape.feed_forward + 4 * shape.hidden + context)
        return 155 * _MB + activations + 8 * shape.vocabulary * (parallel + MAX_DRAFT)

    @classmethod
    def pool_mask_bytes(cls, context: int, parallel: int) -> int:
        """Returns what a GPU reserves for the attention mask over the other requests' cells."""
        return cls._BATCH * 4 * context * (parallel - 1)


class OpenVinoFootprint:
    _BATCH = 256

    def token_bytes(self, layer: KvLayer, narrow: bool) -> int:
        if not narrow:
            return 2 * layer.heads * (layer.key + layer.value)
        # u8, with 8 bytes of scale and zero point per 32 tokens of a key channel and per value.
        return layer.heads * (layer.key * 40 // 32 + layer.value + 8)

    def cache_slots(self, window: int, context: int) -> int:
        # Paged attention keeps the blocks that have slid out of a window.
        return _rounded_up(context, 32)

    def state_bytes(self, shape: ModelShape, context: int) -> int:
        # An upper bound: a device that computes in 16 bits keeps half as much.
        return 4 * shape.caches.state

    def working_bytes(self, shape: ModelShape, weights: int, context: int, parallel: int) -> int:
        activations = self._BATCH * 4 * (3 * shape.feed_forward + 4 * shape.hidden)
        graph = 228 * _MB + shape.layers * 5 * _MB // 4 + 1000 * shape.vocabulary
        # A CPU computes with a repacked copy, which is a little larger. Of the mapped file it
        # then reads only the embedding, so the system can drop the rest.
        repacked = weights * 17 // 100 + min(weights, shape.vocabulary * shape.hidden)
        return graph + repacked + activations + 8 * shape.vocabulary * parallel


FOOTPRINTS: dict[Format, Footprint] = {"gguf": LlamaCppFootprint(), "openvino": OpenVinoFootprint()}
