"""Computes large float32 matrix products on a CPU with NumPy's OpenBLAS.

torch's x86 builds use MKL, which reaches about three quarters of that speed on AMD processors.
"""

from typing import Any

import torch
from torch import Tensor

# Below this many multiplications, waking another pool of threads costs more than it gains.
_LARGE = 2**28


def _suits_openblas(left: Tensor, right: Tensor) -> bool:
    is_large = left.numel() * right.shape[-1] >= _LARGE
    return bool(is_large and left.device.type == "cpu" and left.dtype == torch.float32)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two matrices that need no gradient."""
    if not _suits_openblas(left, right):
        return left @ right
    return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())


class _FrozenLinear(torch.autograd.Function):  # type: ignore[misc]
    """A linear layer whose gradient goes to its inputs alone."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weights: Tensor) -> Tensor:
        context.weights = weights
        return product(inputs, weights.T)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None]:
        return product(gradients.contiguous(), context.weights), None


def linear(inputs: Tensor, weights: Tensor) -> Tensor:
    """Applies frozen weights [rows, columns] to inputs [..., columns]."""
    if not _suits_openblas(inputs, weights.T):
        return torch.nn.functional.linear(inputs, weights)
    outputs = _FrozenLinear.apply(inputs.flatten(0, -2), weights)
    return outputs.unflatten(0, inputs.shape[:-1])
