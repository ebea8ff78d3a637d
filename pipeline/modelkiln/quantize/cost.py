"""What calibrating takes on this machine. docs/quantization.md has the measurements."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from modelkiln.source.reference import ModelInfo
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.host_memory import host_memory

# On 2 cores: seconds for each billion parameters, and for a pass of each thousand tokens.
_FORWARD, _FORWARD_WITHOUT_BF16 = 7, 14
_HESSIAN_PASSES = 5
_GPTQ = 150
_STOCK_QUANTIZER = 40
_START_UP = 10
# For each weight, kept so that a solve can resume.
_SOLVED_BYTES = 1.25
# More would wait for the interpreter's lock.
_MOST_THREADS = 4


class Cost(NamedTuple):
    seconds: float
    disk_bytes: int = 0
    memory_bytes: int = 0
    """Besides what the stock export takes."""


def _has_bf16() -> bool:
    with suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False


def _bytes_to_invert(columns: int) -> int:
    """A Hessian in float32, and the copies that inverting it takes."""
    return 6 * 4 * columns**2


def solver_threads(widest: int) -> int:
    """How many matrices are solved at once."""
    affordable = host_memory() // 5 // _bytes_to_invert(widest)
    return max(1, min(usable_cores(), _MOST_THREADS, affordable))


def cost_of(method: str, info: ModelInfo, tokens: int) -> Cost:
    shape = info.shape
    forward = (_FORWARD if _has_bf16() else _FORWARD_WITHOUT_BF16) * tokens / 1000
    billions = info.parameters / 1e9 / (usable_cores() / 2) ** 0.7
    if method == "imatrix":
        return Cost(_START_UP + billions * (forward + _STOCK_QUANTIZER))
    widest = max(shape.feed_forward, shape.hidden)
    hessians = 3 * (3 * shape.hidden**2 + shape.feed_forward**2)
    return Cost(
        _START_UP + billions * (forward * _HESSIAN_PASSES + _GPTQ + _STOCK_QUANTIZER),
        shape.layers * (hessians + 2 * shape.hidden * tokens)
        + int(_SOLVED_BYTES * info.parameters),
        _bytes_to_invert(widest) * solver_threads(widest),
    )
