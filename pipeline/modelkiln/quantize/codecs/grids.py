"""Codecs for layouts that have no super-blocks."""

import math
from functools import cached_property

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, as_half, divided, extreme, spread
from modelkiln.quantize.rounding import Grid


class Symmetric(Codec):
    """A signed half-precision scale: Q4_0, Q5_0, Q8_0 and OpenVINO's symmetric INT4."""

    def __init__(self, bits: int, group: int = 32) -> None:
        self.bits, self.group, self.block = bits, group, group
        self.lowest, self.highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
        # llama.cpp's 8-bit dot product negates weights, so it cannot take -128.
        self.lowest = max(self.lowest, -127)

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        # `landing` is the level that the largest weight maps to: near an end of the grid, or a
        # little beyond it, where the weight is clipped.
        if self.highest == 127:
            landing = spread(-124, -127, 4)
        else:
            # A finer grid loses less by stopping short of its ends, so it has more worth trying.
            short, count = max(1.3, -self.lowest / 8), max(16, 8 - self.lowest)
            landing = torch.cat(
                [
                    spread(self.lowest + short, self.lowest - 1.5, count),
                    spread(self.highest - short / 2, self.highest + 1, count // 2),
                ]
            )
        scales = as_half(extreme(group) / landing)
        return scales, torch.zeros_like(scales)


class ZeroPoint(Codec):
    """A half-precision scale and a whole-number zero point: OpenVINO's asymmetric INT4."""

    bits, lowest, highest = 4, 0, 15

    def __init__(self, group: int) -> None:
        self.group = self.block = group

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        low, high = group.amin(0).clamp(max=0), group.amax(0).clamp(min=0)
        scales = as_half((high - low) / spread(14, 18.2, 22)).repeat(2, 1)
        zeros = (self.highest / 2 - divided((high + low) / 2, scales)).floor()
        zeros[len(zeros) // 2 :] += 1
        return scales, -scales * zeros.clamp(self.lowest, self.highest)


class Affine(Codec):
    """A half-precision scale and minimum: Q4_1 and Q5_1."""

    lowest = 0

    def __init__(self, bits: int) -> None:
        self.bits, self.highest = bits, 2**bits - 1

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        low, high = group.amin(0), group.amax(0)
        scales = as_half((high - low) / spread(self.highest - 0.8, self.highest + 1.6, 10))
        centred = (low + high - scales * self.highest) / 2
        offsets = as_half(centred + spread(-0.42, 0.42, 6)[..., None] * scales)
        return scales.repeat(len(offsets), 1), offsets.flatten(0, 1)


class WholeRow(Codec):
    """A scale for each row, with a zero point unless symmetric: OpenVINO's per-channel types."""

    def __init__(self, bits: int, symmetric: bool, width: int) -> None:
        self.bits, self.group, self.block = bits, math.gcd(width, 64), width
        self.lowest = -(2 ** (bits - 1)) if symmetric else 0
        self.highest = self.lowest + 2**bits - 1

    def share(self, block: Tensor) -> Tensor:
        low, high = block.amin(0).clamp(max=0), block.amax(0).clamp(min=0)
        # With few levels, it is better to clip a long row's largest weights than to span them all.
        reach = spread(1, 1 if self.highest > 15 else 0.45, 1 if self.highest > 15 else 12)
        if self.lowest:
            scales = as_half(reach * extreme(block) / self.lowest)
            offsets = torch.zeros_like(scales)
        else:
            scales = as_half(reach * (high - low) / self.highest)
            offsets = -scales * divided(-reach * low, scales).round().clamp(0, self.highest)
        losses = []
        for scale, offset in zip(scales, offsets, strict=True):
            levels = divided(block - offset, scale).round().clamp(self.lowest, self.highest)
            losses.append((levels * scale + offset - block).abs().pow(2.5).sum(0))
        best = torch.stack(losses).argmin(0, keepdim=True)
        return torch.cat([scales.gather(0, best), offsets.gather(0, best)])

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        return shared[:1], shared[1:]


class Nonlinear(Codec):
    """IQ4_NL: sixteen levels that lie closer together near zero."""

    LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    bits, lowest, highest = 4, LEVELS[0], LEVELS[-1]

    @cached_property
    def grid(self) -> Grid:
        # Levels are whole numbers, so the nearest one changes only at multiples of a half.
        levels = torch.tensor(self.LEVELS, dtype=torch.float32)
        middles = torch.arange(-256, 256) / 2 + 0.25
        table = levels[(middles[:, None] - levels).abs().argmin(1)]
        return super().grid._replace(table=table.numpy())

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        landing = torch.cat([spread(-100, -146, 14), spread(98, 130, 10)])
        scales = as_half(extreme(group) / landing)
        return scales, torch.zeros_like(scales)
