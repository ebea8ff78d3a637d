"""The one calculation that sizes every config: weights, KV cache and working memory."""

from bisect import bisect_right
from dataclasses import dataclass

from modelkiln_serve.common.errors import InputError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines import device_memory, memory_limit
from modelkiln_serve.engines.footprint import FOOTPRINTS
from modelkiln_serve.engines.support import why_sequential
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.settings import MAX_PARALLEL, Format, ServeOptions
from modelkiln_serve.model.shape import ModelShape
from modelkiln_serve.model.task import TASKS

DEFAULT_CONTEXT = 4096
DEFAULT_PARALLEL = 8
# The NPU pipeline is compiled for one request of a fixed length.
_NPU_CONTEXT = 1024
# With less, a chat has no room for a system prompt and a reply. Only a user may ask for less.
_USEFUL_CONTEXT = 1024
_CONTEXT_STEP = 64
# A flat allowance for decoding an image and running the vision tower on it.
_IMAGE_WORKING_BYTES = 200 * 10**6
# Unset settings leave this share of a device's real memory to everything else.
_HEADROOM = 0.2
# Unasked, a small model without grouped queries would get a cache of many times its own size.
_MODEST_CACHE_BYTES, _MODEST_CACHE_SHARE = 10**9, 1.5


@dataclass(frozen=True)
class MemoryEstimate:
    """A model on a device, against a memory budget."""

    format: Format
    device: str
    shape: ModelShape
    weights: int
    budget: int
    narrow: bool = False
    """Whether the KV cache is in 8 bits."""

    @property
    def _layer_bytes(self) -> list[tuple[int, int]]:
        """For each kind of layer, its sliding window and a token's bytes in all of that kind."""
        shape, footprint = self.shape, FOOTPRINTS[self.format]
        return [
            (shape.window * layer.windowed, count * footprint.token_bytes(layer, self.narrow))
            for layer, count in shape.caches.kv_layers
            if not TASKS[shape.task].is_encoder
        ]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(size for _, size in self._layer_bytes)

    def state(self, context: int, parallel: int) -> int:
        return parallel * FOOTPRINTS[self.format].state_bytes(self.shape, context)

    def kv_cache(self, context: int, parallel: int) -> int:
        """With the recurrent state of the layers that have one instead."""
        slots = FOOTPRINTS[self.format].cache_slots
        tokens = sum(size * slots(window, context) for window, size in self._layer_bytes)
        return parallel * tokens + self.state(context, parallel)

    def irreversible_cache(self, context: int, parallel: int) -> int:
        """The part that cannot be cut back to an earlier token: states and sliding windows."""
        windows = sum(size * min(window, context) for window, size in self._layer_bytes)
        return parallel * windows + self.state(context, parallel)

    def working(self, context: int, parallel: int) -> int:
        shape = self.shape
        # A GPU holds the weights once, as they are stored: it keeps no repacked copy.
        repacked = 0 if Device.parse(self.device).kind == "GPU" else self.weights
        engine = FOOTPRINTS[self.format].working_bytes(shape, repacked, context, parallel)
        if TASKS[shape.task].is_encoder:
            # An encoder holds a layer's activations for its whole batch at once.
            return engine + 4 * context * parallel * (shape.feed_forward + 6 * shape.hidden)
        return engine + (_IMAGE_WORKING_BYTES if shape.task == "vision" else 0)

    def total(self, context: int, parallel: int) -> int:
        return self.weights + self.kv_cache(context, parallel) + self.working(context, parallel)

    def largest_context(self, parallel: int, share: float = 1) -> int:
        """0 when not even the smallest fits."""
        limit = self.shape.max_context
        steps = range(_CONTEXT_STEP, limit + _CONTEXT_STEP, _CONTEXT_STEP)
        fitting = bisect_right(steps, self.budget * share, key=lambda n: self.total(n, parallel))
        return min(limit, fitting * _CONTEXT_STEP)

    def largest_parallel(self, context: int, share: float = 1) -> int:
        counts = range(1, MAX_PARALLEL + 1)
        return bisect_right(counts, self.budget * share, key=lambda n: self.total(context, n))


@dataclass(frozen=True)
class Fit:
    estimate: MemoryEstimate
    context: int
    parallel: int

    @property
    def kv_cache_bytes(self) -> int:
        return self.estimate.kv_cache(self.context, self.parallel)

    @property
    def total_bytes(self) -> int:
        return self.estimate.total(self.context, self.parallel)

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.estimate.budget

    def figures(self) -> dict[str, int]:
        return {
            "context": self.context,
            "parallel": self.parallel,
            "weight_bytes": self.estimate.weights,
            "kv_bytes_per_token": self.estimate.kv_bytes_per_token,
            "kv_cache_bytes": self.kv_cache_bytes,
            "state_bytes": self.estimate.state(self.context, self.parallel),
            "irreversible_bytes": self.estimate.irreversible_cache(self.context, self.parallel),
            "working_bytes": self.estimate.working(self.context, self.parallel),
            "total_bytes": self.total_bytes,
            "one_request_bytes": self.estimate.total(self.context, 1),
            "budget_bytes": self.estimate.budget,
            "model_context": self.estimate.shape.max_context,
            "largest_context": self.estimate.largest_context(self.parallel),
            "largest_parallel": self.estimate.largest_parallel(self.context),
        }

    def describe(self) -> str:
        estimate = self.estimate
        needs = (
            f"context {self.context} x {self.parallel} parallel needs "
            f"{format_size(self.total_bytes)} (weights {format_size(estimate.weights)}, KV cache "
            f"{format_size(self.kv_cache_bytes)}, working memory "
            f"{format_size(estimate.working(self.context, self.parallel))})"
        )
        budget = f"{format_size(estimate.budget)} on {estimate.device}"
        if self.fits:
            return f"{needs} of {budget}"
        return f"{needs}, over the budget of {budget}; {self._remedy()}"

    def _remedy(self) -> str:
        estimate, ways = self.estimate, []
        if context := estimate.largest_context(self.parallel):
            ways.append(f"the largest context that fits is {context} (serve.context)")
        if parallel := estimate.largest_parallel(self.context):
            ways.append(f"this context fits with serve.parallel {parallel}")
        elif self.parallel > 1 and (alone := estimate.largest_context(1)):
            ways.append(f"context {alone} fits with serve.parallel 1")
        ways = ways or ["no context fits"]
        return "; ".join([*ways, "a smaller quant or more memory (serve.memory) would also help"])


def memory_budget(format: Format, device: str) -> int:
    if own := device_memory(format, device):
        return own
    return min(host_memory(), memory_limit(format, device) or host_memory())


def fit_model(
    format: Format,
    device: str,
    shape: ModelShape,
    weights: int,
    options: ServeOptions,
    device_bytes: int | None = None,
) -> Fit:
    """Keeps what `options` sets. Otherwise concurrency gives way, then headroom, then context."""
    if options.context and options.context > shape.max_context:
        raise InputError(
            f"serve.context is {options.context}, and the model was trained for "
            f"{shape.max_context} tokens (max_position_embeddings); set it to that or less"
        )
    budget = options.memory or device_bytes or memory_budget(format, device)
    narrow = (
        options.kv_cache == "q8" if options.kv_cache else shape.narrow_cache and device == "CPU"
    )
    estimate = MemoryEstimate(format, device, shape, weights, budget, narrow)
    share = 1 if options.memory else 1 - _HEADROOM
    on_npu = Device.parse(device).is_npu
    wanted = _NPU_CONTEXT if on_npu else DEFAULT_CONTEXT
    # Past LongRoPE's switch, neither runtime computes what the source does at every length.
    wanted = min(wanted, shape.rope_switch or wanted)
    batch = (
        1
        if on_npu or why_sequential(format, device, shape.task, shape.caches.state_kind)
        else DEFAULT_PARALLEL
    )
    room = max(estimate.largest_context(options.parallel or 1), _USEFUL_CONTEXT)
    context = options.context or min(wanted, room, shape.max_context)
    if not options.memory and (one_cache := estimate.kv_cache(context, 1)):
        modest = (_MODEST_CACHE_BYTES + _MODEST_CACHE_SHARE * weights) // one_cache
        batch = min(batch, max(2, int(modest)))
    parallel = options.parallel or max(1, min(batch, estimate.largest_parallel(context, share)))
    return Fit(estimate, context, parallel)
