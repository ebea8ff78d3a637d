"""Solves and writes one layer of a file, or what lies outside the layers."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.codecs.base import QuantizedMatrix
from modelkiln.quantize.files import SolverFile
from modelkiln.quantize.hessian import LayerProblems, Problem
from modelkiln.quantize.inputs import BATCH, Layer
from modelkiln.quantize.matching import Matrix, embedding_of, is_embedding
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.quantize.solver import MatrixSolver
from modelkiln.quantize.streams import LayerRun, first_hidden
from modelkiln.source.model import SourceModel

# Rows dequantized at once, so that a vocabulary's temporary values stay small.
_ROWS_AT_ONCE = 4096


def write_independently(problems: LayerProblems, layer: Layer, files: list[SolverFile]) -> None:
    """Solves each matrix on the source's inputs, once for all the files that share its type."""
    matrices = list(dict.fromkeys(matrix for file in files for matrix in file.matrices(layer)))
    solver = MatrixSolver(matrices, problems.of, problems.device, problems.dtype)
    for matrix, quantized, takers in solver.solve(*(file.types for file in files)):
        for index in takers:
            files[index].writer.write(matrix, quantized)


class _SequentialLayer:
    """Solves a layer's matrices in turns, and keeps the values that the file gives them."""

    def __init__(
        self, model: SourceModel, problems: LayerProblems, layer: Layer, file: SolverFile
    ) -> None:
        self._model, self._problems, self._file = model, problems, file
        self.unsolved = file.matrices(layer)
        self.values: dict[WeightId, Tensor] = {}
        self._scales: dict[WeightId, Tensor] = {}
        for norm in file.norms(problems, layer):
            kinds = [file.types[m.tensor] for m in self.unsolved if m.weight_id in norm.feeds]
            if any(k.is_coarse or k.activation_block == ACTIVATION_BLOCKS[-1] for k in kinds):
                scales = norm.scales(problems)
                file.writer.write_norm(norm.tensor, norm.values / scales.cpu())
                self._scales |= dict.fromkeys(norm.feeds, scales)

    def _problem(self, weight_id: WeightId, given: list[Tensor] | None = None) -> Problem:
        return self._problems.of(weight_id, given).smoothed(self._scales.get(weight_id))

    def solve_corrected(self, weight_ids: list[WeightId], given: list[Tensor]) -> None:
        """Solves the matrices that read `given`, to give the source's outputs from it."""
        matrices = [matrix for matrix in self.unsolved if matrix.weight_id in weight_ids]
        stated = {each: self._problem(each, given) for each in {m.weight_id for m in matrices}}
        self.keep(self.write(matrices, stated.__getitem__))

    def write(
        self, matrices: list[Matrix], problem_of: Callable[[WeightId], Problem] | None = None
    ) -> Iterator[tuple[Matrix, QuantizedMatrix]]:
        """Solves, writes and yields these matrices, by default on the source's inputs."""
        self.unsolved = [matrix for matrix in self.unsolved if matrix not in matrices]
        model = self._model
        solver = MatrixSolver(matrices, problem_of or self._problem, model.device, model.dtype)
        for matrix, quantized, _ in solver.solve(self._file.types):
            self._file.writer.write(matrix, quantized)
            yield matrix, quantized

    def keep(self, solved: Iterable[tuple[Matrix, QuantizedMatrix]]) -> None:
        """Puts these matrices into `values`, with any smoothing undone."""
        device, dtype = self._model.device, self._model.dtype
        for matrix, quantized in solved:
            if (weight_id := matrix.weight_id) not in self.values:
                source = self._problems.sources[weight_id]
                self.values[weight_id] = source.to(device, dtype, copy=True)
            for part in torch.arange(len(matrix.rows)).split(_ROWS_AT_ONCE):
                values = quantized.rows(part).dequantized().to(device)
                values /= self._scales.get(weight_id, 1)
                self.values[weight_id][matrix.rows[part]] = values.to(dtype)


def write_outer(
    model: SourceModel, problems: LayerProblems, batches: list[Tensor], file: SolverFile
) -> list[Tensor]:
    """Solves the embedding and the head, and returns what the file gives its first layer."""
    outer = _SequentialLayer(model, problems, None, file)
    table, table_id = model.module.get_input_embeddings().weight, embedding_of(model)
    # A file may hold a tied embedding twice, and only one of the two is looked up in.
    copies = [matrix for matrix in outer.unsolved if matrix.weight_id == table_id]
    looked_up = max(copies, key=lambda matrix: is_embedding(matrix.tensor), default=None)
    outer.keep(each for each in outer.write(outer.unsolved) if each[0] is looked_up)
    exact, table.data = table.data, outer.values.get(table_id, table.data)
    hidden = [first_hidden(model, ids) for ids in batches]
    table.data = exact
    return hidden


def write_sequentially(run: LayerRun, problems: LayerProblems, file: SolverFile) -> list[Tensor]:
    """Solves a layer on what the file's earlier layers give it, and returns what it gives on.

    Experts are solved on the source's inputs, since a file routes some tokens differently.
    """
    model = run.model
    hidden = list(file.hidden().to(model.device, copy=True).split(BATCH))
    layer, dense = _SequentialLayer(model, problems, run.index, file), run.dense_modules(hidden)
    layer.keep(layer.write([matrix for matrix in layer.unsolved if matrix.weight_id not in dense]))
    hidden = run.rerun(hidden, layer.values, layer.solve_corrected)
    # These are multiplied without a call of their module, so no batch paused before them.
    layer.keep(layer.write(layer.unsolved))
    return hidden
