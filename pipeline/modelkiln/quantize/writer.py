"""Defines what a format must do to take the solver's matrices."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path

from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.inputs import WeightFiles
from modelkiln.quantize.matching import Matrix


class Writer(ABC):
    """Writes quantized matrices in place, into a file that the stock quantizer has laid out.

    So the file is one that the stock tools could have written, any tensor that the solver
    does not touch has the stock values, and no solved matrix waits in memory. A *type* is any
    string that names a tensor's layout.
    """

    def __init__(self, files: WeightFiles) -> None:
        self.unquantized, self.output, self.target = files.unquantized, files.output, files.target
        self.importance, self.keeps_mxfp4 = files.importance, files.keeps_mxfp4

    @abstractmethod
    def lay_out(self, types: dict[str, str]) -> None:
        """Starts the output afresh. That is not needed if the stock file is there already.

        `types` overrides the types that the target implies. Under `auto`, a tensor that is left out
        gets 8 bits.
        """

    @abstractmethod
    def types(self) -> dict[str, str]:
        """Reads the type of each quantized tensor from the output."""

    @abstractmethod
    def float_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the full-precision file's matrices, as [..., outputs, inputs]."""

    @abstractmethod
    def make_room(self, solved: Collection[str]) -> None:
        """Readies these tensors for `write`, and gives all others the stock quantizer's values."""

    @abstractmethod
    def codec(self, type_name: str, columns: int) -> Codec | None:
        """Returns a type's codec, or None if only the stock quantizer can write that type."""

    @abstractmethod
    def choices(self, rows: int, columns: int) -> dict[str, int]:
        """Returns the types that `auto` may give a tensor of this shape, with their bytes."""

    def activation_block(self, type_name: str) -> int:
        """Returns how many inputs share a scale when the runtime rounds them to 8 bits."""
        return ACTIVATION_BLOCKS[0]

    def step_time(self, tensor: str, type_name: str) -> float:
        """Returns the tensor's time in a batched step, in any unit; zero if types are not timed."""
        return 0

    @abstractmethod
    def write(self, matrix: Matrix, quantized: QuantizedMatrix) -> None: ...

    def norms(self) -> dict[str, Tensor]:
        """Returns the full-precision file's norms, if the format gains from rescaling them."""
        return {}

    def write_norm(self, name: str, values: Tensor) -> None:
        """Replaces one of the `norms` in the output."""
        raise NotImplementedError

    @abstractmethod
    def size(self) -> int:
        """Returns the output's bytes that `max_size` counts."""

    @property
    def runtime_path(self) -> Path:
        """The path that the format's engine opens."""
        return self.output
