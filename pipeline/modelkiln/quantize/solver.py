"""Quantizes matrices by their Hessians, and estimates each possible type's loss."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.cost import matrices_at_once, solver_threads
from modelkiln.quantize.gptq import GptqQuantizer
from modelkiln.quantize.hessian import Problem
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.matmul_hook import WeightId

A = TypeVar("A")
_MOST_COARSE_BITS = 4
_PRICED_ROWS = 128


class TensorType(NamedTuple):
    """A type that the solver can give a tensor."""

    name: str
    codec: Codec
    activation_block: int = ACTIVATION_BLOCKS[0]
    """How many of its inputs share a scale when the runtime rounds them to 8 bits."""

    @property
    def is_coarse(self) -> bool:
        """Whether it loses enough to be worth the solver's further steps."""
        return self.codec.bits <= _MOST_COARSE_BITS

    @property
    def spans(self) -> tuple[int, int, int]:
        """Types with the same spans round their columns in the same order."""
        return self.codec.vector, self.codec.group, self.codec.block


class Solved(NamedTuple):
    matrix: Matrix
    quantized: QuantizedMatrix
    files: list[int]
    """The indexes of the files that have the matrix in this type."""


def _in_threads(tasks: list[Iterator[A]], count: int, device: torch.device) -> Iterator[A]:
    """Yields what the tasks yield, running `count` at once and dividing torch's threads among them.

    A task goes on only as its results are taken, so they do not pile up in memory.
    """
    # torch loads a GPU's linear algebra at its first use, which fails if threads race for it.
    torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))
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
    dtype: torch.dtype = torch.float32
    """The type of the large products that pass errors on."""

    def solve(self, *files: Mapping[str, TensorType]) -> Iterator[Solved]:
        """Quantizes the matrices for each file, which is given as the types of its tensors.

        A matrix that several files have in one type is solved once.
        """
        wanted: defaultdict[Matrix, defaultdict[str, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for index, types in enumerate(files):
            for matrix in (matrix for matrix in self.matrices if matrix.tensor in types):
                wanted[matrix][types[matrix.tensor].name].append(index)

        def cost(matrix: Matrix) -> float:
            return float(len(wanted[matrix]) * len(matrix.rows) * matrix.columns**1.5)

        at_once, tasks = max(1, min(self._at_once(), len(wanted))), []
        threads = solver_threads(self.device.type) // at_once
        # The slowest matrices go first, so that the threads finish together.
        for matrix in sorted(wanted, key=cost, reverse=True):
            kinds = [(files[same[0]][matrix.tensor], same) for same in wanted[matrix].values()]
            tasks.append(self._in_each_type(matrix, kinds, threads))
        return _in_threads(tasks, at_once, self.device)

    def losses(
        self, choices: Mapping[str, list[TensorType]], smoothing: Mapping[WeightId, Tensor]
    ) -> Iterator[tuple[Matrix, Tensor]]:
        """Yields, for each matrix, the KL that each of its tensor's choices is expected to add."""

        def price(matrix: Matrix) -> Iterator[tuple[Matrix, Tensor]]:
            scales = smoothing.get(matrix.weight_id)
            yield matrix, self._losses(choices[matrix.tensor], matrix, scales)

        priced = dict(_in_threads(list(map(price, self.matrices)), self._at_once(), self.device))
        return ((matrix, priced[matrix]) for matrix in self.matrices)

    def _at_once(self) -> int:
        widest = max((matrix.columns for matrix in self.matrices), default=1)
        return matrices_at_once(widest, self.device.type)

    def _in_each_type(
        self, matrix: Matrix, kinds: list[tuple[TensorType, list[int]]], threads: int
    ) -> Iterator[Solved]:
        """Solves a matrix in one type after another. Types with the same spans share factors."""
        for spans in sorted({kind.spans for kind, _ in kinds}):
            alike = [(kind, files) for kind, files in kinds if kind.spans == spans]
            quantize = self._factored(matrix, alike[0][0].codec)
            for kind, files in alike:
                yield Solved(matrix, quantize(kind.codec, threads=threads), files)
            del quantize

    def _factored(self, matrix: Matrix, codec: Codec) -> Callable[..., QuantizedMatrix]:
        """Returns what quantizes the matrix, with any codec that has the spans of this one."""
        problem = self.problem_of(matrix.weight_id)
        quantizer = GptqQuantizer(problem.hessian, [codec], self.dtype)
        targets = problem.weights[matrix.rows].to(self.device)
        if problem.pull is not None:
            targets = targets + quantizer.feedback.solve(problem.pull[matrix.rows])
        outputs = problem.sensitivity.output_hessian(matrix.rows)
        return partial(quantizer.quantize, targets, output_hessian=outputs)

    def _losses(self, kinds: list[TensorType], matrix: Matrix, scales: Tensor | None) -> Tensor:
        """Estimates a matrix's loss in each type, by quantizing a sample of its rows.

        Rows are sampled in proportion to their `row_weights`.
        """
        source, hessian, stats, _ = self.problem_of(matrix.weight_id).smoothed(scales)
        row_weights = stats.row_weights.cpu()[matrix.rows].cumsum(0)
        marks = (torch.arange(_PRICED_ROWS) + 0.5) / _PRICED_ROWS * row_weights[-1]
        rows = matrix.rows[torch.searchsorted(row_weights, marks)]
        weights = source[rows].to(self.device)
        quantizer = GptqQuantizer(hessian, [kind.codec for kind in kinds], self.dtype)
        losses = []
        for kind in kinds:
            errors = quantizer.quantize(weights, kind.codec).dequantized().to(self.device) - weights
            block = ACTIVATION_BLOCKS.index(kind.activation_block)
            loss = ((errors @ hessian) * errors).sum(1).mean() * stats.left_by_output_feedback
            losses.append(loss + stats.rounding_losses[int(scales is not None), block])
        return torch.stack(losses).cpu() * row_weights[-1]
