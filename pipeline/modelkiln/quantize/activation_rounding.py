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


def _relative(squares: Tensor) -> Tensor:
    """Turns each channel's sum of squares into its size, as a multiple of the median size."""
    return (squares / squares.median().clamp(min=1e-6 * squares.max() + 1e-30)).sqrt()


def smoothing_scales(input_squares: Tensor, weight_squares: Tensor) -> Tensor:
    """Returns what to divide each input channel by, given its sums of squares and its weights'.

    Large inputs are scaled down. So are those with small weights, which then get more of a grid.
    """
    excess = (_relative(input_squares) / _LARGE_CHANNEL).clamp(min=1)
    return excess.pow(_SMOOTHING_POWER) / _relative(weight_squares).clamp(1 / 16, 4).sqrt()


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
