"""The contract between the solver and a format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path

from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.inputs import Rewrite
from modelkiln.quantize.matching import Matrix


class Rewriter(ABC):
    """Lets the stock quantizer lay a file out, then puts better values in its tensors.

    So the file is one that the stock tools could have written, and any tensor that the solver
    does not touch has the stock values. A *type* is any string that names a tensor's layout.
    """

    def __init__(self, rewrite: Rewrite) -> None:
        self.unquantized, self.output = rewrite.unquantized, rewrite.output
        self.target, self.importance = rewrite.target, rewrite.importance
        self.keeps_mxfp4 = rewrite.keeps_mxfp4

    @abstractmethod
    def float_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The full-precision file's tensors of two or more dimensions, as [..., outputs, inputs].

        Only to be called after `lay_out`.
        """

    @abstractmethod
    def lay_out(self, types: dict[str, str]) -> dict[str, str]:
        """Starts the output afresh, and returns the type of each quantized tensor.

        `types` overrides the target's. Under `auto`, a tensor that is left out gets 8 bits.
        The output has its size from here on, and its values only after `fill_in`.
        """

    @abstractmethod
    def fill_in(self, solved: Collection[str]) -> None:
        """Gives all other tensors the stock quantizer's values, if `lay_out` has not."""

    @abstractmethod
    def codec(self, type_name: str, columns: int) -> Codec | None:
        """None for a type that only the stock quantizer can write."""

    @abstractmethod
    def choices(self, rows: int, columns: int) -> dict[str, int]:
        """The types that `auto` may give a tensor of this shape, with their bytes."""

    def activation_block(self, type_name: str) -> int:
        """How many of its inputs share a scale when the runtime rounds them to 8 bits."""
        return ACTIVATION_BLOCKS[0]

    def step_time(self, tensor: str, type_name: str) -> float:
        """Its part of a batched step, in any unit. Zero if the format's types are not timed."""
        return 0

    @abstractmethod
    def write(self, matrix: Matrix, quantized: QuantizedMatrix) -> None: ...

    @abstractmethod
    def finish(self) -> int:
        """Completes the output, and returns the bytes that `max_size` counts."""

    @property
    def runtime_path(self) -> Path:
        """What the format's engine opens."""
        return self.output
