"""Quantizes matrices by their Hessians, and estimates each possible type's loss."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.cost import solver_threads
from modelkiln.quantize.gptq import GptqQuantizer, batch_size, quantize_together
from modelkiln.quantize.hessian import Problem
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.matmul_hook import WeightId

A = TypeVar("A")
_PRICED_ROWS = 48


class TensorType(NamedTuple):
    """A type that the solver can give a tensor."""

    name: str
    codec: Codec
    activation_block: int = ACTIVATION_BLOCKS[0]
    """How many of its inputs share a scale when the runtime rounds them to 8 bits."""

    @property
    def spans(self) -> tuple[int, int, int]:
        """Types with the same spans round their columns in the same order."""
        return self.codec.vector, self.codec.group, self.codec.block


Batch = tuple[Matrix, ...]
"""Matrices of one shape that are rounded side by side."""


class Solved(NamedTuple):
    matrix: Matrix
    quantized: QuantizedMatrix
    files: list[int]
    """The indexes of the files that have the matrix in this type."""


class _Factored(NamedTuple):
    """What solving a matrix needs of its `Problem`, for any type with these spans."""

    quantizer: GptqQuantizer
    targets: Tensor
    output_hessian: Tensor | None
    spans: tuple[int, int, int]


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
class MatrixSolver:
    """Quantizes matrices that do not depend on each other's results."""

    matrices: list[Matrix]
    problem_of: Callable[[WeightId], Problem]
    device: torch.device

    def solve(self, *files: Mapping[str, TensorType]) -> Iterator[Solved]:
        """Quantizes the matrices for each file, which is given as the types of its tensors.

        A result's last bits depend on its batch. So each file keeps the batches that it would
        have alone, and a batch that several files have in one type is solved once.
        """
        wanted: defaultdict[Batch, defaultdict[str, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for index, types in enumerate(files):
            for batch in self._batches(types):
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

    def losses(
        self, choices: Mapping[str, list[TensorType]], smoothed: Collection[WeightId] = ()
    ) -> Iterator[tuple[Matrix, Tensor]]:
        """Yields, for each matrix, the KL that each of its tensor's choices is expected to add."""

        def price(matrix: Matrix) -> Iterator[tuple[Matrix, Tensor]]:
            yield matrix, self._losses(choices[matrix.tensor], matrix, matrix.weight_id in smoothed)

        priced = dict(_in_threads(list(map(price, self.matrices)), self._threads()))
        return ((matrix, priced[matrix]) for matrix in self.matrices)

    def _batches(self, types: Mapping[str, TensorType]) -> Iterator[Batch]:
        alike: defaultdict[object, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for matrix in self.matrices if matrix.tensor in types):
            alike[len(matrix.rows), matrix.columns, types[matrix.tensor].name].append(matrix)
        for same in alike.values():
            size = batch_size(len(same[0].rows), same[0].columns, self.device)
            yield from (tuple(same[start : start + size]) for start in range(0, len(same), size))

    def _threads(self) -> int:
        widest = max((matrix.columns for matrix in self.matrices), default=1)
        return solver_threads(widest) if self.device.type == "cpu" else 1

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
        problem = self.problem_of(matrix.weight_id)
        quantizer = GptqQuantizer(problem.hessian, [kind.codec])
        targets = problem.weights[matrix.rows].to(self.device)
        if problem.pull is not None:
            targets = targets + quantizer.feedback.solve(problem.pull[matrix.rows])
        outputs = problem.sensitivity.output_hessian(matrix.rows)
        return _Factored(quantizer, targets, outputs, kind.spans)

    def _solve_batch(
        self, batch: dict[Matrix, _Factored], kind: TensorType, files: list[int], threads: int
    ) -> list[Solved]:
        solved, together = {}, {}
        for matrix, (quantizer, weights, outputs, _) in batch.items():
            if outputs is None:
                together[matrix] = quantizer, weights
            else:
                solved[matrix] = quantizer.quantize(weights, kind.codec, outputs)
        if together:
            results = quantize_together(list(together.values()), kind.codec, threads)
            solved |= zip(together, results, strict=True)
        return [Solved(matrix, each.to("cpu"), files) for matrix, each in solved.items()]

    def _losses(self, kinds: list[TensorType], matrix: Matrix, is_smoothed: bool) -> Tensor:
        """Estimates a matrix's loss in each type, by quantizing a sample of its rows.

        Rows are sampled in proportion to their `row_weights`.
        """
        source, hessian, stats, _ = self.problem_of(matrix.weight_id)
        row_weights = stats.row_weights.cpu()[matrix.rows].cumsum(0)
        marks = (torch.arange(_PRICED_ROWS) + 0.5) / _PRICED_ROWS * row_weights[-1]
        rows = matrix.rows[torch.searchsorted(row_weights, marks)]
        weights = source[rows].to(self.device)
        quantizer, losses = GptqQuantizer(hessian, [kind.codec for kind in kinds]), []
        for kind in kinds:
            errors = quantizer.quantize(weights, kind.codec).dequantized() - weights
            block = ACTIVATION_BLOCKS.index(kind.activation_block)
            loss = ((errors @ hessian) * errors).sum(1).mean() * stats.left_by_output_feedback
            losses.append(loss + stats.rounding_losses[int(is_smoothed), block])
        return torch.stack(losses).cpu() * row_weights[-1]
