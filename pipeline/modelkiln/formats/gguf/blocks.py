"""ggml's block layouts: the codec of each, and how its values are packed into bytes."""

from collections.abc import Callable

import gguf.quants
import torch
from torch import Tensor

from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix, divided
from modelkiln.quantize.codecs.codebook import Codebook
from modelkiln.quantize.codecs.grids import Affine, Nonlinear, Symmetric
from modelkiln.quantize.codecs.superblock import ScalesAndMinimums, SignedScales

_ROWS_AT_ONCE = 4096

# In every function here, the first dimension counts blocks.
Packer = Callable[[Tensor, Tensor, Tensor, Tensor], list[Tensor]]
"""Turns levels, scales, offsets and shared values into each block's fields, as bytes."""


def _bits(values: Tensor, bits: int, run: int) -> Tensor:
    """Packs the low `bits` of each value into bytes, in ggml's interleaved order.

    `run` consecutive values go into the lowest bits of `run` consecutive bytes. The next `run`
    values go into the bits above them, and so on until those bytes are full.
    """
    planes = (values.to(torch.uint8) & (2**bits - 1)).view(len(values), -1, 8 // bits, run)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (planes << shifts).sum(2, dtype=torch.uint8).flatten(1)


def _halves(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def _units(values: Tensor, unit: Tensor) -> Tensor:
    return divided(values, unit).round().to(torch.int16)


def _nonlinear_codes(levels: Tensor) -> Tensor:
    return torch.searchsorted(torch.tensor(Nonlinear.LEVELS, dtype=levels.dtype), levels)


def _q4_0(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(scales), _bits(levels + 8, 4, 16)]


def _q4_1(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(scales), _halves(offsets), _bits(levels, 4, 16)]


def _q5_0(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(scales), _bits((levels + 16) >> 4, 1, 1), _bits(levels + 16, 4, 16)]


def _q5_1(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(scales), _halves(offsets), _bits(levels >> 4, 1, 1), _bits(levels, 4, 16)]


def _q8_0(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(scales), levels.to(torch.uint8)]


def _iq4_nl(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(scales), _bits(_nonlinear_codes(levels), 4, 16)]


def _iq4_xs(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    units, codes = _units(scales, shared) + 32, _nonlinear_codes(levels)
    return [_halves(shared), _bits(units >> 4, 2, 1), _bits(units, 4, 1), _bits(codes, 4, 16)]


def _q2_k(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    units = torch.cat([_units(scales, shared[:, :1]), _units(-offsets, shared[:, 1:])], 1)
    return [_bits(units, 4, 16), _bits(levels, 2, 32), _halves(shared)]


def _q3_k(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    units, codes = _units(scales, shared) + 32, levels + 4
    weights = [_bits(codes >> 2, 1, 32), _bits(codes, 2, 32)]
    return [*weights, _bits(units, 4, 8), _bits(units >> 4, 2, 4), _halves(shared)]


def _six_bit_pairs(scales: Tensor, offsets: Tensor, shared: Tensor) -> Tensor:
    """Packs the 6-bit scales and minimums of a Q4_K or Q5_K block's eight groups into 12 bytes.

    Those of the first four groups take the low 6 bits of the first 8 bytes. Those of the last four
    put their top 2 bits in the rest of these bytes, and their low 4 bits in the last 4 bytes.
    """
    units = torch.cat([_units(scales, shared[:, :1]), _units(-offsets, shared[:, 1:])], 1)
    first, last = (half.flatten(1) for half in units.view(-1, 2, 2, 4).unbind(2))
    return torch.cat([(first | (last >> 4 << 6)).to(torch.uint8), _bits(last, 4, 4)], 1)


def _q4_k(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    return [_halves(shared), _six_bit_pairs(scales, offsets, shared), _bits(levels, 4, 32)]


def _q5_k(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    *head, low = _q4_k(levels, scales, offsets, shared)
    return [*head, _bits(levels >> 4, 1, 32), low]


def _q6_k(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    units, codes = _units(scales, shared).to(torch.uint8), levels + 32
    return [_bits(codes, 4, 64), _bits(codes >> 4, 2, 32), units, _halves(shared)]


def _codebook(name: str, group: int, factor: float, usual: float, even_signs: bool) -> Codebook:
    (kind := getattr(gguf.quants, name)).init_grid()
    return Codebook(torch.tensor(kind.grid[0, 0]), group, factor, usual, even_signs)


_IQ2_XXS = _codebook("IQ2_XXS", 32, 0.25, 22, even_signs=True)
_IQ2_XS = _codebook("IQ2_XS", 16, 0.25, 22, even_signs=True)
_IQ2_S = _codebook("IQ2_S", 16, 0.25, 22, even_signs=False)
_IQ3_XXS = _codebook("IQ3_XXS", 32, 0.5, 26, even_signs=True)
_IQ3_S = _codebook("IQ3_S", 32, 2, 6.2, even_signs=False)


def _coded(
    codec: Codebook, levels: Tensor, scales: Tensor, shared: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the entries' indexes, the signs in bytes of eight, and each group's units."""
    places = 64 ** torch.arange(width := codec.entries.shape[1])
    known, order = (codec.entries.long() * places).sum(1).sort()
    keys = (levels.abs().view(len(levels), -1, width) * places).sum(2)
    signs = _bits(levels < 0, 1, 1).long() & (127 if codec.even_signs else 255)
    units = divided(scales, shared * codec.factor).floor().long()
    return order[torch.searchsorted(known, keys)], signs, units


def _little_endian(values: Tensor, size: int) -> Tensor:
    return ((values[..., None] >> 8 * torch.arange(size)) & 255).to(torch.uint8)


def _signs_and_units(signs: Tensor, units: Tensor) -> Tensor:
    """Packs each group's four sets of seven signs, and its unit above them, into four bytes."""
    packed = (signs.view(*units.shape, 4) << 7 * torch.arange(4)).sum(2)
    return _little_endian(packed | units << 28, 4)


def _iq2_xxs(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    indexes, signs, units = _coded(_IQ2_XXS, levels, scales, shared)
    groups = indexes.view(*units.shape, 4).to(torch.uint8), _signs_and_units(signs, units)
    return [_halves(shared), torch.cat(groups, 2).flatten(1)]


def _iq2_xs(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    indexes, signs, units = _coded(_IQ2_XS, levels, scales, shared)
    return [_halves(shared), _little_endian(indexes | signs << 9, 2).flatten(1), _bits(units, 4, 1)]


def _iq2_s(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    indexes, signs, units = _coded(_IQ2_S, levels, scales, shared)
    low = _bits(torch.cat([indexes & 255, signs], 1), 8, 1)
    return [_halves(shared), low, _bits(indexes >> 8, 2, 1), _bits(units, 4, 1)]


def _iq3_xxs(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    indexes, signs, units = _coded(_IQ3_XXS, levels, scales, shared)
    return [_halves(shared), _bits(indexes, 8, 1), _signs_and_units(signs, units).flatten(1)]


def _iq3_s(levels: Tensor, scales: Tensor, offsets: Tensor, shared: Tensor) -> list[Tensor]:
    indexes, signs, units = _coded(_IQ3_S, levels, scales, shared)
    entries = [_bits(indexes & 255, 8, 1), _bits(indexes >> 8, 1, 1)]
    return [_halves(shared), *entries, _bits(signs, 8, 1), _bits(units, 4, 1)]


LAYOUTS: dict[str, tuple[Codec, Packer]] = {
    "Q4_0": (Symmetric(4), _q4_0),
    "Q4_1": (Affine(4), _q4_1),
    "Q5_0": (Symmetric(5), _q5_0),
    "Q5_1": (Affine(5), _q5_1),
    "Q8_0": (Symmetric(8), _q8_0),
    "IQ4_NL": (Nonlinear(), _iq4_nl),
    "IQ4_XS": (SignedScales(Nonlinear(), unit_bits=6), _iq4_xs),
    "IQ2_XXS": (_IQ2_XXS, _iq2_xxs),
    "IQ2_XS": (_IQ2_XS, _iq2_xs),
    "IQ2_S": (_IQ2_S, _iq2_s),
    "IQ3_XXS": (_IQ3_XXS, _iq3_xxs),
    "IQ3_S": (_IQ3_S, _iq3_s),
    "Q2_K": (ScalesAndMinimums(2, group=16, unit_bits=4), _q2_k),
    "Q3_K": (SignedScales(Symmetric(3, group=16), unit_bits=6), _q3_k),
    "Q4_K": (ScalesAndMinimums(4, group=32, unit_bits=6), _q4_k),
    "Q5_K": (ScalesAndMinimums(5, group=32, unit_bits=6), _q5_k),
    "Q6_K": (SignedScales(Symmetric(6, group=16), unit_bits=8), _q6_k),
}


def pack(quantized: QuantizedMatrix, type_name: str) -> bytes:
    codec, packer = LAYOUTS[type_name]
    packed = []
    for start in range(0, len(quantized.levels), _ROWS_AT_ONCE):
        rows = quantized.rows(slice(start, start + _ROWS_AT_ONCE))
        blocks = rows.levels.numel() // codec.block
        parts = (part.reshape(blocks, part.numel() // blocks) for part in vars(rows).values())
        packed.append(torch.cat(packer(*parts), 1).numpy().tobytes())
    return b"".join(packed)
