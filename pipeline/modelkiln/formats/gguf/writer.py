"""Puts the solver's blocks into a GGUF that llama.cpp's quantizer has laid out."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from modelkiln.common.gguf_types import FILE_TYPES, FLOAT_TYPES, block_of
from modelkiln.formats.gguf.blocks import LAYOUTS, pack
from modelkiln.formats.gguf.norms import read_norms
from modelkiln.formats.gguf.quantize import quantize
from modelkiln.formats.gguf.speed import STEP_TIMES, weights_per_token
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.writer import Writer
from modelkiln.recipe.keys import AUTO
from modelkiln_serve.model.gguf_header import GgufTensor, read_gguf

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ALIGNMENT = 32
_WIDEST = "Q8_0"
# The largest share of the full-precision file to copy. More needs disk that `plan` does not count.
_MOST_COPIED = 0.05
CHOICES = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K"),
    *("IQ4_XS", "IQ4_NL", "Q4_K", "Q5_0", "Q5_K", "Q5_1", "Q6_K", _WIDEST),
)


def float_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    for tensor in read_gguf(path).tensors:
        if len(tensor.shape) > 1 and tensor.type in _DTYPES:
            data = torch.from_numpy(
                np.memmap(tensor.file, np.uint8, "c", tensor.offset, tensor.size)
            )
            yield tensor.name, data.view(_DTYPES[tensor.type]).view(tensor.shape)


def _copy_with_zeros(source: Path, path: Path, zeroed: Collection[str]) -> None:
    """Copies a GGUF with the `zeroed` tensors as zeros, which are holes and take no disk."""
    tensors, data = read_gguf(source).tensors, np.memmap(source, np.uint8, "r")
    with path.open("wb") as file:
        file.write(data[: min(tensor.offset for tensor in tensors)].data)
        for tensor in (tensor for tensor in tensors if tensor.name not in zeroed):
            file.seek(tensor.offset)
            file.write(data[tensor.offset : tensor.offset + tensor.size].data)
        file.truncate(len(data))


class GgufWriter(Writer):
    _layout: tuple[int, dict[str, str]] | None = None
    _zeroed: frozenset[str] = frozenset()
    """The tensors that hold zeros in the output, until the solver writes them."""
    _tensors: dict[str, GgufTensor]

    def float_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return float_tensors(self.unquantized)

    def lay_out(self, types: dict[str, str]) -> None:
        label = self.target.quant
        if label == AUTO:
            shapes = {tensor.name: tensor.shape for tensor in read_gguf(self.unquantized).tensors}
            weights = Counter({_WIDEST: 1})
            for name, kind in types.items():
                weights[kind] += math.prod(shapes[name])
            # The metadata holds only one file type, so use that of the commonest tensor type.
            commonest = weights.most_common(1)[0][0]
            label = next(name for name, kind in FILE_TYPES.items() if kind.main == commonest)
            types = dict.fromkeys(shapes, _WIDEST) | types
        self._layout = FILE_TYPES[label].number, types
        matrices = {t.name for t in read_gguf(self.unquantized).tensors if len(t.shape) > 1}
        self._quantize_all_but(matrices, *self._layout)

    def types(self) -> dict[str, str]:
        exact = (*FLOAT_TYPES, "MXFP4") if self.keeps_mxfp4 else FLOAT_TYPES
        return {t.name: t.type for t in read_gguf(self.output).tensors if t.type not in exact}

    def make_room(self, solved: Collection[str]) -> None:
        if self._layout and not self._zeroed.issubset(solved):
            self._quantize_all_but(solved, *self._layout)
        self._tensors = {tensor.name: tensor for tensor in read_gguf(self.output).tensors}

    def _quantize_all_but(
        self, solved: Collection[str], file_type: int, types: dict[str, str]
    ) -> None:
        """Runs llama.cpp's quantizer, on zeros in place of the `solved` tensors where it can.

        The solver overwrites those anyway, and rounding real weights takes the quantizer minutes.
        """
        source = self.unquantized
        left = sum(tensor.size for tensor in read_gguf(source).tensors if tensor.name not in solved)
        self._zeroed = frozenset(solved if left < _MOST_COPIED * source.stat().st_size else ())
        with TemporaryDirectory(dir=self.output.parent) as scratch:
            if self._zeroed:
                _copy_with_zeros(self.unquantized, source := Path(scratch, source.name), solved)
            quantize(source, self.output, file_type, self.importance, types, self.keeps_mxfp4)

    def codec(self, type_name: str, columns: int) -> Codec | None:
        return LAYOUTS[type_name][0] if type_name in LAYOUTS else None

    def choices(self, rows: int, columns: int) -> dict[str, int]:
        sizes = {}
        for kind in CHOICES:
            block, block_bytes = block_of(kind)
            if columns % block == 0:
                sizes[kind] = -(-rows * columns // block * block_bytes // _ALIGNMENT) * _ALIGNMENT
        return sizes

    def activation_block(self, type_name: str) -> int:
        return block_of(type_name)[0]

    def step_time(self, tensor: str, type_name: str) -> float:
        return self._weights_per_token[tensor] * STEP_TIMES[type_name]

    @cached_property
    def _weights_per_token(self) -> dict[str, float]:
        return weights_per_token(read_gguf(self.unquantized))

    def write(self, matrix: Matrix, quantized: QuantizedMatrix) -> None:
        tensor = self._tensors[matrix.tensor]
        blocks = pack(quantized, tensor.type)
        with self.output.open("r+b") as file:
            file.seek(tensor.offset + matrix.index * len(blocks))
            file.write(blocks)

    def norms(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(v) for name, v in read_norms(self.unquantized).items()}

    def write_norm(self, name: str, values: Tensor) -> None:
        with self.output.open("r+b") as file:
            file.seek(self._tensors[name].offset)
            file.write(values.float().numpy().tobytes())

    def size(self) -> int:
        return self.output.stat().st_size
