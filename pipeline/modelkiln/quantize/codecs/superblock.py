"""Codecs for 256-weight super-blocks, whose scales are multiples of a shared float16 unit."""

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, as_half, divided, extreme, spread
from modelkiln.quantize.rounding import Grid

_HEADROOM = 1.05


def _around(count: int) -> Tensor:
    """Returns this many steps of one, centred on zero."""
    return spread(-(count - 1) / 2, (count - 1) / 2, count)


def _bounds(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each group's lowest value, capped at zero, and its range from there.

    The layout subtracts a minimum that is never negative, so a grid cannot start above zero.
    """
    low = groups.amin(-2).clamp(max=0)
    return low, groups.amax(-2) - low


class ScalesAndMinimums(Codec):
    """Q2_K, Q4_K and Q5_K: each group has a scale and a minimum, each with its own shared unit."""

    block = 256
    lowest = 0

    def __init__(self, bits: int, group: int, unit_bits: int) -> None:
        self.bits, self.group = bits, group
        self.highest, self.most_units = 2**bits - 1, 2**unit_bits - 1

    def share(self, block: Tensor) -> Tensor:
        low, width = _bounds(block.view(-1, self.group, block.shape[1]))
        # The widest group needs room for the candidates above its own scale and minimum too.
        units = torch.stack([width.amax(0) / self.highest, -low.amin(0)]) / self.most_units
        return as_half(_HEADROOM * units)

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        scale_unit, minimum_unit = shared
        low, width = _bounds(group)
        # The candidates are the stored values around the grid that just spans the group.
        wanted = divided(width / (self.highest + 0.2), scale_unit) + _around(10)
        scales = wanted.round().clamp(1, self.most_units) * scale_unit
        centred = low + (width - scales * self.highest) / 2
        wanted = divided(-centred, minimum_unit) + _around(6)[..., None]
        minimums = wanted.round_().clamp_(0, self.most_units).mul_(-minimum_unit)
        return scales.repeat(len(minimums), 1), minimums.flatten(0, 1)


class SignedScales(Codec):
    """Q3_K, Q6_K and IQ4_XS: another codec's grid, with scales that are signed whole numbers."""

    block = 256

    def __init__(self, plain: Codec, unit_bits: int) -> None:
        self.plain, self.most_units = plain, 2 ** (unit_bits - 1)
        self.bits, self.group = plain.bits, plain.group
        self.lowest, self.highest = plain.lowest, plain.highest

    def share(self, block: Tensor) -> Tensor:
        return as_half(extreme(block) / self.lowest / -self.most_units)[None]

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        wanted, offsets = self.plain.candidates(group, shared)
        units = divided(wanted, shared).round().clamp(-self.most_units, self.most_units - 1)
        return units * shared, offsets

    @property
    def grid(self) -> Grid:
        return self.plain.grid
