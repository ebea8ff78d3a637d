"""The codec of llama.cpp's IQ2 and IQ3 types, which store neighbours as an entry of a codebook."""

from functools import cached_property

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, as_half, divided
from modelkiln.quantize.rounding import VECTOR, Grid

_MOST_UNITS = 15
# The scales that are tried, in units, from the one that a group's size suggests.
_TRIED = (-3, -2, -1, 0, 1, 2)


class Codebook(Codec):
    """Each entry holds the magnitudes of 4 or 8 weights, and their signs are stored apart.

    A group's scale is (k + 0.5) * `factor` * a shared unit, for k from 0 to 15.
    """

    vector, block = VECTOR, 256

    def __init__(
        self, entries: Tensor, group: int, factor: float, usual_level: float, even_signs: bool
    ) -> None:
        """`usual_level` is the RMS of well-scaled levels."""
        self.entries, self.group, self.factor = entries, group, factor
        self.usual_level, self.even_signs = usual_level, even_signs
        self.highest = int(entries.max())
        self.lowest, self.bits = -self.highest, 2 if entries.shape[1] == self.vector else 3

    @cached_property
    def grid(self) -> Grid:
        entries = self.entries.T.contiguous().numpy()
        return super().grid._replace(entries=entries, even_signs=self.even_signs)

    def _wanted(self, groups: Tensor) -> Tensor:
        by_size = groups.square().mean(-2).sqrt() / self.usual_level
        return torch.maximum(by_size, 0.8 * groups.abs().amax(-2) / self.highest)

    def share(self, block: Tensor) -> Tensor:
        wanted = self._wanted(block.view(-1, self.group, block.shape[1])).amax(0)
        return as_half(wanted / (_MOST_UNITS - 0.5) / self.factor)[None]

    def candidates(self, group: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        units = divided(self._wanted(group), shared * self.factor).floor()
        units = (units + group.new_tensor(_TRIED)[:, None]).clamp(0, _MOST_UNITS)
        scales = shared * (units + 0.5) * self.factor
        return scales, torch.zeros_like(scales)
