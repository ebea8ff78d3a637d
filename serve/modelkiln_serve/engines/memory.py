"""Estimates the memory that a model needs, and chooses serving settings that fit.

Every config is sized from this one calculation of weights, KV cache and working memory.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Self

from modelkiln_serve.common.errors import InputError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines import device_memory, memory_limit
from modelkiln_serve.engines.footprint import FOOTPRINTS, LlamaCppFootprint
from modelkiln_serve.engines.support import why_sequential
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.settings import MAX_PARALLEL, Format, ServeOptions
from modelkiln_serve.model.shape import ModelShape
from modelkiln_serve.model.split import WHOLE, Split, allowed_splits, can_split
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
# Each byte that a split leaves free costs speed, so it leaves at most llama-server's own margin.
_SPLIT_HEADROOM_BYTES = 2**30
# The default `parallel` keeps the KV cache within BYTES + SHARE * weights. A small model without
# grouped queries would otherwise get a cache of many times its own size.
_MODEST_CACHE_BYTES, _MODEST_CACHE_SHARE = 10**9, 1.5


@dataclass(frozen=True)
class MemoryEstimate:
    """Estimates a model's memory on a device, for any context and concurrency."""

    format: Format
    device: str
    shape: ModelShape
    weights: int
    budget: int
    narrow: bool = False
    """Whether the KV cache is in 8 bits."""
    split: Split | None = None
    """Where a GGUF on a GPU has its weights. None for any other model."""
    host_budget: int | None = None
    """The memory for the CPU's side of a split. None if the model is for another machine."""
    shares_memory: bool = False
    """Whether the GPU's side comes out of the host's memory too, as an integrated GPU's does."""
    spare: int = 0
    """The bytes of the budget that a split leaves free, if it is chosen to fit."""

    @property
    def _layer_bytes(self) -> list[tuple[int, int]]:
        """Lists each kind of layer's sliding window, and a token's bytes in all of that kind."""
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
        """Returns the KV cache's bytes, with the recurrent state of the layers that have one."""
        slots = FOOTPRINTS[self.format].cache_slots
        tokens = sum(size * slots(window, context) for window, size in self._layer_bytes)
        return parallel * tokens + self.state(context, parallel)

    def irreversible_cache(self, context: int, parallel: int) -> int:
        """Returns the bytes that cannot be cut back to an earlier token: states and windows."""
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
        engine += LlamaCppFootprint.pool_mask_bytes(context, parallel) if self.split else 0
        return engine + (_IMAGE_WORKING_BYTES if shape.task == "vision" else 0)

    def total(self, context: int, parallel: int) -> int:
        return self.weights + self.kv_cache(context, parallel) + self.working(context, parallel)

    def sides(self, context: int, parallel: int) -> tuple[int, int]:
        """Returns the bytes that count against the device's budget, and those against the host's.

        A layer's cache lies beside its attention, and each side needs working memory.
        """
        if not self.split:
            return self.total(context, parallel), 0
        shape, working = self.shape, self.working(context, parallel)
        on_cpu = self.split.cpu_layers(shape.layers)
        gpu_share, cpu_share = shape.parts.shares(self.split)
        # A GPU reads a long prompt with the CPU's weights too, copied over a matrix at a time.
        gpu_share += shape.parts.matrix_share if self.split != WHOLE else 0
        gpu, cpu = (
            int(self.weights * share) + self._of_layers(count).kv_cache(context, parallel) + working
            for share, count in ((gpu_share, shape.layers - on_cpu), (cpu_share, on_cpu))
        )
        return gpu, max(cpu, self.total(context, parallel)) if self.shares_memory else cpu

    def _of_layers(self, count: int) -> Self:
        """Returns the estimate with the caches of `count` layers, rounding each kind's part up."""
        caches, layers = self.shape.caches, self.shape.layers
        kinds = [(kind, ceil(number * count / layers)) for kind, number in caches.kv_layers]
        caches = caches._replace(kv_layers=kinds, state=caches.state * count // layers)
        return replace(self, shape=self.shape.model_copy(update={"caches": caches}))

    def fits(self, context: int, parallel: int, share: float = 1) -> bool:
        """Tells whether each side is within this share of its budget."""
        device, host = self.sides(context, parallel)
        fits_host = not self.host_budget or host <= self.host_budget * share
        return device <= self.budget * share and fits_host

    def with_split(self, options: ServeOptions, context: int, parallel: int) -> Self:
        """Returns the estimate with the first allowed split that the GPU holds, or the last."""
        for split in allowed_splits(options, self.shape.layers, self.shape.parts):
            estimate = replace(self, split=split)
            if estimate.sides(context, parallel)[0] <= self.budget - self.spare:
                break
        return estimate

    def largest_context(self, parallel: int, share: float = 1) -> int:
        """Returns the longest context that fits, or 0 if none does."""
        limit = self.shape.max_context
        steps = range(_CONTEXT_STEP, limit + _CONTEXT_STEP, _CONTEXT_STEP)
        fitting = bisect_right(steps, False, key=lambda n: not self.fits(n, parallel, share))
        return min(limit, fitting * _CONTEXT_STEP)

    def largest_parallel(self, context: int, share: float = 1) -> int:
        counts = range(1, MAX_PARALLEL + 1)
        return bisect_right(counts, False, key=lambda n: not self.fits(context, n, share))


@dataclass(frozen=True)
class Fit:
    """Holds the serving settings that were chosen for a model, and says whether they fit."""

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
    def device_bytes(self) -> int:
        return self.estimate.sides(self.context, self.parallel)[0]

    @property
    def host_bytes(self) -> int:
        return self.estimate.sides(self.context, self.parallel)[1]

    @property
    def split_settings(self) -> dict[str, Any]:
        """Returns the split as keys of `Serving` or `ServeOptions`."""
        return (self.estimate.split or WHOLE)._asdict()

    @property
    def fits(self) -> bool:
        return self.estimate.fits(self.context, self.parallel)

    def figures(self) -> dict[str, int]:
        return self._split_figures() | {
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

    def _split_figures(self) -> dict[str, int]:
        if not (split := self.estimate.split):
            return {}
        layers, host_budget = self.estimate.shape.layers + 1, self.estimate.host_budget
        return {
            "layers": layers,
            "gpu_layers": split.gpu_layers or layers,
            "cpu_expert_layers": split.cpu_expert_layers,
            "gpu_bytes": self.device_bytes,
            "host_bytes": self.host_bytes,
        } | ({"host_budget_bytes": host_budget} if host_budget else {})

    def describe(self) -> str:
        estimate = self.estimate
        said = (
            f"context {self.context} x {self.parallel} parallel needs "
            f"{format_size(self.total_bytes)} (weights {format_size(estimate.weights)}, KV cache "
            f"{format_size(self.kv_cache_bytes)}, working memory "
            f"{format_size(estimate.working(self.context, self.parallel))})"
        )
        if estimate.split:
            said += f"; with {estimate.split.describe(estimate.shape.layers)}, that is "
            said += format_size(self.device_bytes)
        said += _against(self.device_bytes, estimate.budget, estimate.device)
        if estimate.split:
            said += f", and {format_size(self.host_bytes)}"
            said += _against(self.host_bytes, estimate.host_budget, "the host")
        return said if self.fits else f"{said}; {self._remedy()}"

    def _remedy(self) -> str:
        estimate, ways = self.estimate, []
        if context := estimate.largest_context(self.parallel):
            ways.append(f"the largest context that fits is {context} (serve.context)")
        if parallel := estimate.largest_parallel(self.context):
            ways.append(f"this context fits with serve.parallel {parallel}")
        elif self.parallel > 1 and (alone := estimate.largest_context(1)):
            ways.append(f"context {alone} fits with serve.parallel 1")
        ways = (ways or ["no context fits"]) + self._splitting()
        return "; ".join([*ways, "a smaller quant or more memory (serve.memory) would also help"])

    def _splitting(self) -> list[str]:
        """Names `serve.gpu_layers` as a remedy, where it is one."""
        estimate, sizes = self.estimate, (self.context, self.parallel)
        if not estimate.split:
            on_gpu = Device.parse(estimate.device).kind == "GPU"
            return ["a GGUF could be split with the CPU (serve.gpu_layers)"] if on_gpu else []
        auto = estimate.with_split(ServeOptions(gpu_layers="auto"), *sizes)
        if auto.split and auto.fits(*sizes):
            placed = auto.split.describe(estimate.shape.layers)
            return [f"it fits with serve.gpu_layers auto, which at this context puts {placed}"]
        return ["no split with the CPU (serve.gpu_layers) fits either"]


def _against(needed: int, budget: int | None, where: str) -> str:
    """Words the end of a sentence that compares the needed bytes with a budget."""
    if not budget:
        return f" on {where}"
    return (
        f"{' of' if needed <= budget else ', over the budget of'} {format_size(budget)} on {where}"
    )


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
    """Chooses the settings that `options` leaves unset, so that the model fits the device.

    Concurrency gives way first, then the GPU's layers if they may, then headroom, then context.
    `device_bytes` is the memory of a device that is on another machine.
    """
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
    if can_split(format, device):
        is_real = not options.memory and not device_bytes
        estimate = replace(
            estimate,
            host_budget=None if device_bytes else host_memory(),
            shares_memory=is_real and not device_memory(format, device),
            spare=min(int(budget * (1 - share)), _SPLIT_HEADROOM_BYTES),
        )
        full = options.context or min(wanted, shape.max_context)
        estimate = estimate.with_split(options, full, options.parallel or 1)
    room = max(estimate.largest_context(options.parallel or 1), _USEFUL_CONTEXT)
    context = options.context or min(wanted, room, shape.max_context)
    if not options.memory and (one_cache := estimate.kv_cache(context, 1)):
        modest = (_MODEST_CACHE_BYTES + _MODEST_CACHE_SHARE * weights) // one_cache
        batch = min(batch, max(2, int(modest)))
    parallel = options.parallel or max(1, min(batch, estimate.largest_parallel(context, share)))
    return Fit(estimate, context, parallel)
