"""Finds an artifact's matrices in the source by their values.

Converters rename tensors, reorder rows, split fused matrices and stack experts. Every row
keeps its numbers through all that, so no table for each architecture is needed.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from modelkiln.quantize.inputs import Layer
from modelkiln.quantize.matmul_hook import WeightId, matrices_in
from modelkiln.source.model import SourceModel
from modelkiln.source.tensor_names import is_text_tensor


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix of the artifact, and where it comes from."""

    tensor: str
    """The name of its tensor in the artifact."""
    index: int
    """Its index in a tensor of stacked experts, or else 0."""
    weight_id: WeightId
    rows: Tensor
    """For each of its rows, the index of that row in the source's matrix."""
    columns: int
    layer: Layer


def source_matrices(model: SourceModel, layer: Layer) -> dict[WeightId, Tensor]:
    """Reads a layer's matrices, or the outer ones, as [outputs, inputs] in their stored type."""
    parameters = model.outer if layer is None else model.layers[layer].parameters()
    transposed = {part.weight for part in model.module.modules() if isinstance(part, Conv1D)}
    found: dict[WeightId, Tensor] = {}
    for parameter in parameters:
        if parameter.dim() > 1 and is_text_tensor(name := model.names[parameter]):
            data = model.stored(parameter)
            found |= matrices_in(name, data.T if parameter in transposed else data)
    return found


def embedding_of(model: SourceModel) -> WeightId:
    return WeightId(model.names[model.module.get_input_embeddings().weight])


def is_embedding(tensor: str) -> bool:
    return "emb" in tensor


def _row_keys(matrix: Tensor) -> list[int]:
    return [zlib.crc32(row) for row in matrix.contiguous().view(torch.uint8).numpy()]


class _Matcher:
    """Matches tensors with the source matrices of one layer, row by row.

    In a layer each source row is matched only once, so equal matrices pair off in order. An
    embedding and a head may be equal too, or be one matrix, so they go by their names.
    """

    def __init__(self, model: SourceModel, layer: Layer) -> None:
        self.layer, self.sources = layer, source_matrices(model, layer)
        self._table = embedding_of(model)
        self._free: dict[tuple[WeightId, torch.dtype], dict[int, list[int]]] = {}

    def _free_rows(self, weight_id: WeightId, dtype: torch.dtype) -> dict[int, list[int]]:
        if (weight_id, dtype) not in self._free:
            self._free[weight_id, dtype] = defaultdict(list)
            for row, key in enumerate(_row_keys(self.sources[weight_id].to(dtype))):
                self._free[weight_id, dtype][key].append(row)
        return self._free[weight_id, dtype]

    def _claim_rows(self, weight_id: WeightId, values: Tensor, keys: list[int]) -> Tensor | None:
        source = self.sources[weight_id]
        if source.shape[1] != values.shape[1] or len(source) < len(values):
            return None
        if keys[0] not in (free := self._free_rows(weight_id, values.dtype)):
            return None
        left = {key: list(free.get(key, ())) for key in keys}
        try:
            rows = torch.tensor([left[key].pop(0) for key in keys])
        except IndexError:
            return None
        if not torch.equal(source[rows].to(values.dtype), values):
            return None
        free.update(left)
        return rows

    def match(self, tensor: str, values: Tensor) -> list[Matrix]:
        """Returns the matrices of a tensor, or an empty list unless all of them are found."""
        found, sources = [], list(self.sources)
        if self.layer is None:
            self._free.clear()
            sources.sort(key=lambda each: (each == self._table) != is_embedding(tensor))
        for index, matrix in enumerate(matrices_in(tensor, values).values()):
            keys = _row_keys(matrix)
            for weight_id in sources:
                if (rows := self._claim_rows(weight_id, matrix, keys)) is not None:
                    found.append(
                        Matrix(tensor, index, weight_id, rows, matrix.shape[1], self.layer)
                    )
                    break
            else:
                return []
        return found


def layer_of(tensor: str) -> Layer:
    """Returns the first number in a tensor's name, which is taken as its layer."""
    return int(number[1]) if (number := re.search(r"\.(\d+)\.", tensor)) else None


def find_matrices(
    model: SourceModel, tensors: Iterable[tuple[str, Tensor]]
) -> dict[str, list[Matrix]]:
    """Finds each tensor's matrices in the source, and leaves out tensors that it lacks."""
    matchers: dict[Layer, _Matcher] = {}
    found = {}
    for name, values in tensors:
        layer = number if (number := layer_of(name)) in range(len(model.layers)) else None
        if layer not in matchers:
            # A layer's tensors come one after another, so keep only the outer tensors' matcher.
            matchers = {key: kept for key, kept in matchers.items() if key is None}
            matchers[layer] = _Matcher(model, layer)
        if matrices := matchers[layer].match(name, values):
            found[name] = matrices
    return found
