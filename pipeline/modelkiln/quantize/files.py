"""A file that the solver fills: its matrices in the source, their types, and how far it has got."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.inputs import Layer
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.smoothing import Norm, find_norms
from modelkiln.quantize.solver import TensorType
from modelkiln.quantize.writer import Writer

Matches = dict[str, list[Matrix]]
"""For each of a file's tensors that the source has, its matrices."""
_PROGRESS = "progress.safetensors"


@dataclass(eq=False)
class SolverFile:
    writer: Writer
    tensors: Matches
    work: Path
    types: dict[str, TensorType] = field(default_factory=dict)
    """The type of each tensor that the solver will write. `make_room` sets them."""

    def type_of(self, tensor: str, name: str) -> TensorType | None:
        codec = self.writer.codec(name, self.tensors[tensor][0].columns)
        return TensorType(name, codec, self.writer.activation_block(name)) if codec else None

    def make_room(self) -> None:
        """Readies the tensors whose types, as the file is laid out now, the solver can write."""
        kinds = self.writer.types()
        self.types = {
            name: kind for name in self.tensors if (kind := self.type_of(name, kinds[name]))
        }
        self.writer.make_room(self.types)

    def left_to_stock(self) -> dict[str, str]:
        """Gives the reason for each tensor that keeps the stock quantizer's values."""
        return {
            name: f"the solver cannot write {kind}"
            if name in self.tensors
            else "the converter changed their values"
            for name, kind in self.writer.types().items()
            if name not in self.types
        }

    def matrices(self, layer: Layer) -> list[Matrix]:
        """Lists the matrices of a layer that the solver writes."""
        return [m for name in self.types for m in self.tensors[name] if m.layer == layer]

    @property
    def is_sequential(self) -> bool:
        """Whether its matrices make up for the errors of those before them."""
        is_coarse = any(kind.is_coarse for kind in self.types.values())
        return is_coarse or self.writer.target.effort == "best"

    @cached_property
    def _norms(self) -> dict[str, Tensor]:
        return self.writer.norms() if self.writer.target.effort == "best" else {}

    def norms(self, problems: LayerProblems, layer: Layer) -> list[Norm]:
        """Lists the layer's norms that may be smoothed."""
        rows = {weight_id: len(weights) for weight_id, weights in problems.sources.items()}
        return list(find_norms(problems.folder, layer, self._norms, self.matrices(layer), rows))

    @property
    def reached(self) -> int:
        """The first layer that is not written, or -1 until the embedding and the head are."""
        return int(load_checkpoint(self.work / _PROGRESS).get("layer", -1))

    def hidden(self) -> Tensor:
        """Returns what the written layers make of the text, if the file is sequential."""
        return load_checkpoint(self.work / _PROGRESS)["hidden"]

    def reach(self, layer: int, hidden: list[Tensor] | None = None) -> None:
        states = {"hidden": torch.cat(hidden)} if hidden else {}
        save_checkpoint(self.work / _PROGRESS, {"layer": torch.tensor(layer)} | states)
