"""What the solver must know about a block layout.

Every layout stores a weight as `scale * level + offset`, with one scale and offset for each
*group* of neighbours in a row. Some also share values among the groups of a longer *block*.
A codec offers the (scale, offset) pairs that its layout can store exactly; the solver picks.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from modelkiln.quantize.rounding import Grid


@dataclass(frozen=True)
class QuantizedMatrix:
    """A quantized matrix, before it is packed into one format's bytes."""

    levels: Tensor
    """int16 [rows, columns]"""
    scales: Tensor
    """[rows, groups]"""
    offsets: Tensor
    """[rows, groups]"""
    shared: Tensor
    """[rows, blocks, n]: the n values that the groups of each block share."""

    def dequantized(self) -> Tensor:
        grouped = self.levels.view(*self.scales.shape, -1)
        return (grouped * self.scales[..., None] + self.offsets[..., None]).flatten(1)

    def rows(self, index: Tensor | slice) -> "QuantizedMatrix":
        return QuantizedMatrix(*(part[index] for part in vars(self).values()))

    @staticmethod
    def stacked(parts: list["QuantizedMatrix"]) -> "QuantizedMatrix":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return QuantizedMatrix(*(torch.cat(field) for field in fields))


class Codec(ABC):
    vector = 1
    """How many neighbours are stored as one entry of a codebook."""
    group = 32
    block = 32
    bits: int
    """The whole bits that each weight's level takes."""
    lowest: int
    highest: int

    def share(self, block: Tensor) -> Tensor:
        """Computes the values [n, rows] that a block's groups share, from weights [block, rows]."""
        return block[:0]

    @abstractmethod
    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Proposes scales and offsets, each [candidates, rows], for weights [group, rows]."""

    @property
    def grid(self) -> Grid:
        return Grid(np.float32(self.lowest), np.float32(self.highest))


def as_half(values: Tensor) -> Tensor:
    return values.clamp(-65504, 65504).half().float()


def divided(values: Tensor, by: Tensor) -> Tensor:
    """Returns values / by, and zero where `by` is zero, as the scale of a group of zeros is."""
    return values * torch.where(by == 0, 0, 1 / by)


def extreme(group: Tensor) -> Tensor:
    """Returns each row's weight of the largest magnitude, with its sign, from [group, rows]."""
    low, high = group.amin(0), group.amax(0)
    return torch.where(high > -low, high, low)


def spread(first: float, last: float, count: int) -> Tensor:
    return torch.linspace(first, last, count)[:, None]
