"""The codec of llama.cpp's IQ2 and IQ3 types, which store neighbours as an entry of a codebook."""

from functools import cached_property

import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, as_half, divided

_MOST_UNITS = 15
# The scales that are tried, in units, from the one that a group's size suggests.
_TRIED = (-3, -2, -1, 0, 1, 2)
# The table of nearest entries has about this many cells, and reaches this far beyond the top level.
_TABLE_CELLS, _TABLE_REACH = 5**8, 1.15


def _scores_at_once(device: torch.device) -> int:
    """Returns how many scores a search makes at once. On a CPU they must stay in its cache."""
    return 2**18 if device.type == "cpu" else 2**28


class Codebook(Codec):
    """Each entry holds the magnitudes of 4 or 8 weights, and their signs are stored apart.

    A group's scale is (k + 0.5) * `factor` * a shared unit, for k from 0 to 15.
    """

    vector, block = 8, 256

    def __init__(
        self, entries: Tensor, group: int, factor: float, usual_level: float, even_signs: bool
    ) -> None:
        """`usual_level` is the RMS of well-scaled levels.

        With `even_signs` only seven of eight signs are stored, so negative ones come in pairs.
        """
        self.entries, self.group, self.factor = entries, group, factor
        self.usual_level, self.even_signs = usual_level, even_signs
        self.highest = int(entries.max())
        self.lowest, self.bits = -self.highest, 2 if entries.shape[1] == self.vector else 3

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

    def _signs(self, weights: Tensor, importance: Tensor) -> Tensor:
        """Returns the signs [vectors, 8]. An odd count is mended where that costs least."""
        signs = torch.where(weights < 0, -1.0, 1.0)
        if self.even_signs:
            cheapest = (importance * weights.abs()).argmin(1, keepdim=True)
            signs.scatter_(1, cheapest, signs.gather(1, cheapest) * signs.prod(1, keepdim=True))
        return signs

    def _nearest_entries(self, magnitudes: Tensor, importance: Tensor) -> Tensor:
        """Searches all entries for those of least weighted error. Both are [vectors, width]."""
        entries, found = self.entries.to(magnitudes.device), []
        # For costs c, an entry g lowers the error by twice (c w) . g - c . g^2 / 2.
        terms = torch.cat([entries, entries.square() / -2], 1).T
        factors = torch.cat([importance * magnitudes, importance], 1)
        for part in factors.split(_scores_at_once(factors.device) // len(entries)):
            # `argmax` is ten times as slow as `amax`, so it gets only a row and a column.
            gains = (part @ terms).view(len(part), -1, 16)
            column = gains.amax(1).argmax(1)
            row = gains.take_along_dim(column[:, None, None], 2).argmax(1)[:, 0]
            found.append(16 * row + column)
        return entries.index_select(0, torch.cat(found))

    @cached_property
    def _table(self) -> tuple[int, Tensor]:
        """The number of bins for each magnitude, and the entry nearest to each cell of bins."""
        width = self.entries.shape[1]
        bins = round(_TABLE_CELLS ** (1 / width))
        middles = (torch.arange(bins) + 0.5) * _TABLE_REACH * self.highest / bins
        cells = torch.cartesian_prod(*[middles] * width)
        return bins, self._nearest_entries(cells, torch.ones_like(cells))

    def _best_scales(self, magnitudes: Tensor, importance: Tensor, scales: Tensor) -> Tensor:
        """Picks each row's scale by the entries in the table, which is quicker than searching."""
        (bins, table), width = self._table, self.entries.shape[1]
        table, errors = table.to(scales.device), []
        places = bins ** torch.arange(width - 1, -1, -1.0, device=scales.device)
        for scale in scales[..., None]:
            cells = divided(magnitudes, scale * (_TABLE_REACH * self.highest / bins))
            cells = cells.floor_().clamp_(0, bins - 1).view(-1, width) @ places
            missed = table.index_select(0, cells.int()).view_as(magnitudes) * scale - magnitudes
            errors.append(missed.square_().mul_(importance).sum(1))
        return scales.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]

    def search(self, group: Tensor, importance: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the levels [group, rows] and each row's scale, for the least weighted error."""
        weights, importance = group.T.contiguous(), importance.T.contiguous()
        signs = self._signs(*(each.view(-1, self.vector) for each in (weights, importance)))
        magnitudes, width = weights * signs.view_as(weights), self.entries.shape[1]
        scale = self._best_scales(magnitudes, importance, self.candidates(group, shared)[0])
        wanted = divided(magnitudes, scale[:, None]).view(-1, width)
        levels = self._nearest_entries(wanted, importance.view(-1, width)).view_as(signs) * signs
        return levels.view_as(weights).T, scale
