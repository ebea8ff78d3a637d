"""Estimates the loss from a runtime's rounding of inputs to 8 bits, with one scale per block.

One large channel coarsens its whole block (Dettmers et al. 2022, arXiv:2208.07339). So the long
blocks of llama.cpp's K-quants can lose more than the weights do.
"""

import torch
from torch import Tensor

ACTIVATION_BLOCKS = (32, 256)
# A channel is large from this many times the median, and its excess is divided by this power of it.
# More than that costs the weights more than it saves the inputs.
_LARGE_CHANNEL, _SMOOTHING_POWER = 3, 0.4


def smoothing_scales(squares: Tensor) -> Tensor:
    """Returns what to divide each channel by, given its sum of squares. Most get a one."""
    sizes = (squares / squares.median().clamp(min=1e-6 * squares.max() + 1e-30)).sqrt()
    return (sizes / _LARGE_CHANNEL).clamp(min=1).pow(_SMOOTHING_POWER)


def rounding_losses(inputs: Tensor, gradients: Tensor) -> Tensor:
    """Returns sum((rounding error * gradient) ** 2) for each of `ACTIVATION_BLOCKS`.

    That estimates twice the KL that the rounding adds, summed over these tokens. Both arguments are
    [tokens, columns], and the gradients are with respect to the inputs.
    """
    padding = 0, -inputs.shape[1] % max(ACTIVATION_BLOCKS)
    inputs, gradients = (torch.nn.functional.pad(t.float(), padding) for t in (inputs, gradients))
    losses = []
    for size in ACTIVATION_BLOCKS:
        blocks = inputs.reshape(-1, size)
        steps = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        errors = (blocks / steps).round_().mul_(steps).sub_(blocks)
        losses.append(errors.mul_(gradients.reshape(-1, size)).square_().sum())
    return torch.stack(losses)
