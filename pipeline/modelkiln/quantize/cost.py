"""Estimates the time, disk and memory to run and calibrate a source, from its shapes alone."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from modelkiln.quantize.inputs import BATCH, weighed_windows
from modelkiln.recipe.keys import WINDOW
from modelkiln.source.reference import ModelInfo
from modelkiln.source.spec import Compute
from modelkiln.source.tensor_names import is_text_tensor
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.host_memory import host_memory

# The share of a device's matrix-product speed that a whole pass through the model reaches.
_EFFICIENCY = 0.65
# GPTQ's time per weight, as a number of floating-point operations. The CPU does most of it, also
# beside a GPU.
_GPTQ_FLOPS = 15_000
# More threads than this would mostly wait for the interpreter's lock.
_MOST_THREADS = 4
# What the factors of matrices that are solved at once may take of a GPU's memory.
_GPU_FACTOR_BYTES = 2**31
_LAYER = re.compile(r"\.(\d+)\.")


class Cost(NamedTuple):
    seconds: float = 0
    disk_bytes: int = 0
    memory_bytes: int = 0
    """The memory needed on the device that torch computes on."""


def _bytes_to_factor(columns: int) -> int:
    """Returns the bytes of a float32 Hessian and of the copies that factoring it takes."""
    return 6 * 4 * columns**2


def _weighed(tokens: int) -> int:
    return WINDOW * weighed_windows(tokens // WINDOW)


def solver_threads(device: str) -> int:
    """Returns how many threads round weights. Apple's GPUs cannot be used from several."""
    return 1 if device == "mps" else min(usable_cores(), _MOST_THREADS)


def matrices_at_once(widest: int, device: str) -> int:
    """Returns how many matrices to solve at once, each with its own factors in memory."""
    room = host_memory() // 5 if device == "cpu" else _GPU_FACTOR_BYTES
    return max(1, min(solver_threads(device), room // _bytes_to_factor(widest)))


@dataclass(frozen=True)
class Workload:
    """The sizes of a model that its costs depend on. Each counts values, not bytes."""

    info: ModelInfo
    outer: int
    """The weights outside the layers."""
    layer: int
    """The weights of the largest layer."""
    largest: int
    """The weights of the largest tensor."""
    active: float
    """The weights that one token is multiplied with."""
    layer_inputs: int
    """The inputs that the largest layer's matrices take for one token, at most."""
    active_hessians: float
    """The Hessian entries that one token updates."""

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        weights: Counter[str | None] = Counter()
        inputs: Counter[str | None] = Counter()
        tensors, active, active_hessians = info.untied(info.loaded_tensors), 0.0, 0.0
        for name, shape in tensors.items():
            layer = found[1] if is_text_tensor(name) and (found := _LAYER.search(name)) else None
            weights[layer] += math.prod(shape)
            if layer and len(shape) > 1:
                matrices = math.prod(shape[:-2])
                used = min(matrices, info.experts_per_token or matrices)
                inputs[layer] += used * shape[-1]
                active += used * math.prod(shape[-2:])
                active_hessians += used * shape[-1] ** 2
        return cls(
            info,
            outer=weights.pop(None, 0),
            layer=max(weights.values(), default=0),
            largest=max(map(math.prod, tensors.values())),
            active=active + info.shape.vocabulary * info.shape.hidden,
            layer_inputs=max(inputs.values(), default=0),
            active_hessians=active_hessians,
        )

    def pass_seconds(self, tokens: float, flops: float) -> float:
        """Estimates the seconds of one forward pass over this many tokens."""
        return 2 * self.active * tokens / (_EFFICIENCY * flops)

    def _activations(self, tokens: int) -> int:
        return 4 * tokens * (3 * max(self.info.row_widths, default=0) + 6 * self.info.shape.hidden)

    def source_memory(self, depth: int) -> int:
        """Estimates the bytes needed to run the source on `depth` tokens at once.

        It counts the outer weights and one layer in float32, a second copy of that layer while it
        is stacked, the activations and the logits.
        """
        logits = 4 * 3 * WINDOW * self.info.shape.vocabulary
        return 4 * self.outer + 8 * self.layer + self._activations(depth) + logits

    def imatrix(self, tokens: int, compute: Compute) -> Cost:
        memory = self.source_memory(BATCH * WINDOW) + 12 * tokens * self.info.shape.hidden
        return Cost(self.pass_seconds(tokens, compute.flops), 0, memory)

    def weighing_seconds(self, tokens: int, compute: Compute) -> float:
        """Counts two forward passes and a backward one, on the part of the text that is weighed."""
        return 3 * self.pass_seconds(_weighed(tokens), compute.flops)

    def _hessian_seconds(self, tokens: int, compute: Compute) -> float:
        """Counts the lower triangle of each Hessian."""
        return self.active_hessians * tokens / (_EFFICIENCY * compute.flops)

    def solver(self, tokens: int, compute: Compute, mixes: int = 0) -> Cost:
        """Estimates the cost of solving a file, or of pricing its types and solving `mixes`."""
        shape, weights, weighed = self.info.shape, self.info.parameters, _weighed(tokens)
        widest = max([shape.hidden, *self.info.row_widths])
        used = solver_threads(compute.device) / usable_cores()
        rounding = weights * _GPTQ_FLOPS / (used * compute.cpu_flops)
        # The source's pass, the file's own, and the products of inherited errors with inputs.
        seconds = 3 * self.pass_seconds(tokens, compute.flops) + rounding
        seconds = max(1, mixes) * (seconds + self._hessian_seconds(tokens, compute))
        seconds += self.weighing_seconds(tokens, compute)
        pricing = self.pass_seconds(weighed, compute.flops) + self._hessian_seconds(
            weighed, compute
        )
        value = 2 if compute.has_bfloat16 else 4
        # The source's inputs to a layer's matrices, and the file's to the one that is being solved.
        inputs = value * tokens * (self.layer_inputs + widest + 4 * shape.hidden)
        factors = _bytes_to_factor(widest) * matrices_at_once(widest, compute.device)
        steps = (
            4 * self.layer + 4 * 4 * BATCH * WINDOW * shape.vocabulary,
            8 * self.layer + 2 * self._activations(BATCH * WINDOW),
            (2 + 2 * value) * self.layer + inputs + factors,
            14 * self.largest,
        )
        return Cost(
            seconds + (pricing + rounding / 2) * bool(mixes),
            value * shape.hidden * max(weighed * shape.layers, 2 * tokens),
            4 * self.outer + 12 * weighed * shape.hidden + max(steps),
        )
