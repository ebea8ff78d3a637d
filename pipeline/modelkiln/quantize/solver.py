"""Quantizes one layer's matrices by their Hessians, and estimates each possible type's loss."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.cost import solver_threads
from modelkiln.quantize.gptq import GptqQuantizer, batch_size, quantize_together
from modelkiln.quantize.hessian import HessianStats, stats_folder
from modelkiln.quantize.inputs import Layer
from modelkiln.quantize.matching import Matrix, source_matrices
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.source.model import SourceModel

A = TypeVar("A")
_PRICED_ROWS = 48


class TensorType(NamedTuple):
    """A type that the solver can give a tensor."""

    name: str
    codec: Codec
    activation_block: int = ACTIVATION_BLOCKS[0]
    """How many of its inputs share a scale when the runtime rounds them to 8 bits."""

    @property
    def spans(self) -> tuple[int, int]:
        """Its group and block. Types with the same ones round their columns in the same order."""
        return self.codec.group, self.codec.block


Batch = tuple[Matrix, ...]
"""Matrices of one shape that are rounded side by side."""


class Solved(NamedTuple):
    matrix: Matrix
    quantized: QuantizedMatrix
    files: list[int]
    """The indexes of the files that have the matrix in this type."""


class _Factored(NamedTuple):
    """What solving a matrix needs of its Hessians, for any type with these spans."""

    quantizer: GptqQuantizer
    output_hessian: Tensor | None
    spans: tuple[int, int]


def _in_threads(tasks: list[Iterator[A]], count: int) -> Iterator[A]:
    """Yields what the tasks yield, running `count` at once and dividing torch's threads among them.

    GPTQ's steps are too small to share among threads, so each thread takes whole matrices. A task
    goes on only as its results are taken, so they do not pile up in memory.
    """
    cores = torch.get_num_threads()
    torch.set_num_threads(max(1, cores // count))
    waiting = deque(tasks)
    running: dict[Future[A | None], Iterator[A]] = {}
    try:
        with ThreadPoolExecutor(count) as pool:
            while waiting or running:
                while waiting and len(running) < count:
                    task = waiting.popleft()
                    running[pool.submit(next, task, None)] = task
                done = wait(running, return_when=FIRST_COMPLETED).done.pop()
                task = running.pop(done)
                if (result := done.result()) is not None:
                    running[pool.submit(next, task, None)] = task
                    yield result
    finally:
        torch.set_num_threads(cores)


@dataclass
class LayerSolver:
    """Quantizes the matrices of one layer, whose Hessians have been collected."""

    matrices: list[Matrix]
    sources: dict[WeightId, Tensor]
    folder: Path
    device: torch.device
    remembers: bool = False
    """Whether solved matrices are kept in `folder`, for a search that will ask for them again."""

    @classmethod
    def of(
        cls, model: SourceModel, layer: Layer, matrices: list[Matrix], hessians: Path
    ) -> "LayerSolver":
        own = [matrix for matrix in matrices if matrix.layer == layer]
        return cls(own, source_matrices(model, layer), stats_folder(hessians, layer), model.device)

    def solve(self, *files: Mapping[str, TensorType]) -> Iterator[Solved]:
        """Quantizes the layer for each file, which is given as the types of its tensors.

        A result's last bits depend on its batch. So each file keeps the batches that it would
        have alone, and a batch that several files have in one type is solved once.
        """
        wanted: defaultdict[Batch, defaultdict[str, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for index, types in enumerate(files):
            unsolved = []
            for matrix in (matrix for matrix in self.matrices if matrix.tensor in types):
                if remembered := self._remembered(matrix, types[matrix.tensor]):
                    yield Solved(matrix, remembered, [index])
                else:
                    unsolved.append(matrix)
            for batch in self._batches(unsolved, types):
                wanted[batch][types[batch[0].tensor].name].append(index)

        def cost(batch: Batch) -> float:
            work = len(wanted[batch]) * len(batch) * len(batch[0].rows)
            return float(work * batch[0].columns ** 1.5)

        threads, tasks = self._threads(), []
        # The slowest batches go first, so that the threads finish together.
        for batch in sorted(wanted, key=cost, reverse=True):
            kinds = [(files[same[0]][batch[0].tensor], same) for same in wanted[batch].values()]
            tasks.append(self._in_each_type(batch, kinds, threads if len(wanted) == 1 else 1))
        for solved in _in_threads(tasks, threads):
            yield from solved

    def losses(self, choices: Mapping[str, list[TensorType]]) -> Iterator[tuple[Matrix, Tensor]]:
        """Yields, for each matrix, the KL that each of its tensor's choices is expected to add."""

        def price(matrix: Matrix) -> Iterator[tuple[Matrix, Tensor]]:
            yield matrix, self._losses(choices, matrix)

        priced = dict(_in_threads(list(map(price, self.matrices)), self._threads()))
        return ((matrix, priced[matrix]) for matrix in self.matrices)

    def _batches(self, matrices: list[Matrix], types: Mapping[str, TensorType]) -> Iterator[Batch]:
        alike: defaultdict[object, list[Matrix]] = defaultdict(list)
        for matrix in matrices:
            alike[len(matrix.rows), matrix.columns, types[matrix.tensor].name].append(matrix)
        for same in alike.values():
            size = batch_size(len(same[0].rows), same[0].columns, self.device)
            yield from (tuple(same[start : start + size]) for start in range(0, len(same), size))

    def _threads(self) -> int:
        widest = max((matrix.columns for matrix in self.matrices), default=1)
        return solver_threads(widest) if self.device.type == "cpu" else 1

    def _stats(self, matrix: Matrix) -> HessianStats:
        # Raise if the layer's Hessians are gone, so that its matrices are not taken for unused
        # ones.
        self.folder.stat()
        found = HessianStats.load(self.folder, matrix.weight_id, self.device)
        rows = len(self.sources[matrix.weight_id])
        return found or HessianStats.unseen(rows, matrix.columns, self.device)

    def _solved_file(self, matrix: Matrix, kind: TensorType) -> Path:
        identity = matrix.weight_id, matrix.rows.tolist(), kind.name
        return self.folder / f"solved-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"

    def _remembered(self, matrix: Matrix, kind: TensorType) -> QuantizedMatrix | None:
        if not (saved := self.remembers and load_checkpoint(self._solved_file(matrix, kind))):
            return None
        return QuantizedMatrix(**saved | {"levels": saved["levels"].short() + kind.codec.lowest})

    def _in_each_type(
        self, batch: Batch, kinds: list[tuple[TensorType, list[int]]], threads: int
    ) -> Iterator[list[Solved]]:
        """Solves a batch in one type after another. Types with the same spans share its factors."""
        factored: dict[Matrix, _Factored] = {}
        for kind, files in sorted(kinds, key=lambda pair: pair[0].spans):
            if any(each.spans != kind.spans for each in factored.values()):
                factored.clear()
            factored = factored or {matrix: self._factored(matrix, kind) for matrix in batch}
            yield self._solve_batch(factored, kind, files, threads)

    def _factored(self, matrix: Matrix, kind: TensorType) -> _Factored:
        stats = self._stats(matrix)
        quantizer = GptqQuantizer(stats.damped_hessian(), [kind.codec])
        return _Factored(quantizer, stats.output_hessian(matrix.rows), kind.spans)

    def _solve_batch(
        self, batch: dict[Matrix, _Factored], kind: TensorType, files: list[int], threads: int
    ) -> list[Solved]:
        solved, together = {}, {}
        for matrix, (quantizer, outputs, _) in batch.items():
            weights = self.sources[matrix.weight_id][matrix.rows].to(self.device)
            if outputs is None:
                together[matrix] = quantizer, weights
            else:
                solved[matrix] = quantizer.quantize(weights, kind.codec, outputs)
        if together:
            results = quantize_together(list(together.values()), kind.codec, threads)
            solved |= zip(together, results, strict=True)
        for matrix, each in solved.items() if self.remembers else ():
            levels = (each.levels - kind.codec.lowest).byte()
            save_checkpoint(self._solved_file(matrix, kind), vars(each) | {"levels": levels})
        return [Solved(matrix, each.to("cpu"), files) for matrix, each in solved.items()]

    def _losses(self, choices: Mapping[str, list[TensorType]], matrix: Matrix) -> Tensor:
        """Estimates a matrix's loss in each type, by quantizing a sample of its rows.

        Rows are sampled in proportion to their `row_weights`.
        """
        stats, kinds = self._stats(matrix), choices[matrix.tensor]
        row_weights = stats.row_weights.cpu()[matrix.rows].cumsum(0)
        marks = (torch.arange(_PRICED_ROWS) + 0.5) / _PRICED_ROWS * row_weights[-1]
        rows = matrix.rows[torch.searchsorted(row_weights, marks)]
        weights = self.sources[matrix.weight_id][rows].to(self.device)
        hessian = stats.damped_hessian()
        quantizer, losses = GptqQuantizer(hessian, [kind.codec for kind in kinds]), []
        for kind in kinds:
            errors = quantizer.quantize(weights, kind.codec).dequantized() - weights
            block = ACTIVATION_BLOCKS.index(kind.activation_block)
            loss = ((errors @ hessian) * errors).sum(1).mean() * stats.left_by_output_feedback
            losses.append(loss + stats.rounding_losses[block])
        return torch.stack(losses).cpu() * row_weights[-1]
