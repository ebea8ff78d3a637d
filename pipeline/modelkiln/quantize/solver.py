"""Solves an artifact's tensors, one matrix at a time, and prices the types they could have."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, cast

import torch

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS
from modelkiln.quantize.budget import Candidate, Candidates
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.cost import solver_threads
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.gptq import GptqQuantizer
from modelkiln.quantize.hessian import HessianStats
from modelkiln.quantize.matching import Matrix, find_matrices
from modelkiln.quantize.rewriter import Rewriter
from modelkiln.stages.children import report_progress

A = TypeVar("A")
B = TypeVar("B")
_PRICED_ROWS = 48


def _map_matrices(
    function: Callable[[Matrix, A], B], work: list[tuple[Matrix, A]]
) -> Iterator[tuple[Matrix, B]]:
    """GPTQ's steps are too small to share among threads, so each thread takes a whole matrix."""
    matrices = [matrix for matrix, _ in work]
    cores, count = torch.get_num_threads(), solver_threads(max([1, *(m.columns for m in matrices)]))
    done, total = 0, sum(len(matrix.rows) * matrix.columns for matrix in matrices)
    torch.set_num_threads(max(1, cores // count))
    pool = ThreadPoolExecutor(count)
    try:
        results = pool.map(lambda job: function(*job), work)
        for matrix, result in zip(matrices, results, strict=True):
            yield matrix, result
            report_progress(done := done + len(matrix.rows) * matrix.columns, total)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


class Solver:
    def __init__(self, decoder: Decoder, rewriter: Rewriter, folder: Path) -> None:
        self.rewriter, self.folder, self.device = rewriter, folder, decoder.device
        self.types = rewriter.lay_out({})
        quantized = (item for item in rewriter.float_tensors() if item[0] in self.types)
        self.matrices = find_matrices(decoder, quantized)

    def _hessian_stats(self, matrix: Matrix) -> HessianStats:
        found = HessianStats.load(self.folder, matrix.weight_id, self.device)
        return found or HessianStats.unseen(len(matrix.source), matrix.columns, self.device)

    def solve(self) -> int:
        """Rewrites what was laid out, and returns its bytes."""
        work = [
            (matrix, codec)
            for name, matrices in self.matrices.items()
            if (codec := self.rewriter.codec(self.types[name], matrices[0].columns))
            for matrix in matrices
        ]
        self.rewriter.fill_in({matrix.tensor for matrix, _ in work})
        for matrix, quantized in _map_matrices(self._quantize, work):
            self.rewriter.write(matrix, quantized)
        return self.rewriter.finish()

    def _quantize(self, matrix: Matrix, codec: Codec) -> QuantizedMatrix:
        """A matrix is solved once in each type, however often a search or a new run asks."""
        identity = matrix.weight_id, matrix.rows.tolist(), self.types[matrix.tensor]
        file = self.folder / f"solved-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
        if saved := load_checkpoint(file):
            return QuantizedMatrix(**saved | {"levels": saved["levels"].short() + codec.lowest})
        stats, weights = self._hessian_stats(matrix), matrix.source[matrix.rows].to(self.device)
        quantizer = GptqQuantizer(stats.damped_hessian(), [codec])
        solved = quantizer.quantize(weights, codec, stats.output_hessian(matrix.rows)).to("cpu")
        save_checkpoint(file, vars(solved) | {"levels": (solved.levels - codec.lowest).byte()})
        return solved

    def solve_as(self, types: dict[str, str]) -> int:
        self.types = self.rewriter.lay_out(types)
        return self.solve()

    def left_to_stock(self) -> dict[str, str]:
        """The tensors that `solve` does not touch, each with the reason."""
        left = {}
        for name, kind in self.types.items():
            if name not in self.matrices:
                left[name] = "the converter changed their values"
            elif not self.rewriter.codec(kind, self.matrices[name][0].columns):
                left[name] = f"the solver cannot write {kind}"
        return left

    def sizes(self) -> dict[str, dict[str, int]]:
        """For each tensor, the bytes of each type that `auto` may give it."""
        return {
            name: self.rewriter.choices(sum(len(m.rows) for m in matrices), matrices[0].columns)
            for name, matrices in self.matrices.items()
        }

    def candidates(self) -> Candidates:
        sizes = self.sizes()
        work = [(matrix, sizes[name]) for name, each in self.matrices.items() for matrix in each]
        losses = {name: torch.zeros(len(kinds)) for name, kinds in sizes.items()}
        for matrix, each in _map_matrices(self._losses, work):
            losses[matrix.tensor] += each
        return {
            name: [
                Candidate(size, loss, kind, self.rewriter.step_time(name, kind))
                for (kind, size), loss in zip(kinds.items(), losses[name].tolist(), strict=True)
            ]
            for name, kinds in sizes.items()
        }

    def _losses(self, matrix: Matrix, kinds: Iterable[str]) -> torch.Tensor:
        """Each type really rounds a sample of rows, drawn by how much they matter."""
        stats = self._hessian_stats(matrix)
        row_weights = stats.row_weights.cpu()[matrix.rows].cumsum(0)
        marks = (torch.arange(_PRICED_ROWS) + 0.5) / _PRICED_ROWS * row_weights[-1]
        weights = matrix.source[matrix.rows[torch.searchsorted(row_weights, marks)]].to(self.device)
        hessian = stats.damped_hessian()
        codecs = {kind: cast(Codec, self.rewriter.codec(kind, matrix.columns)) for kind in kinds}
        quantizer, losses = GptqQuantizer(hessian, list(codecs.values())), []
        for kind, codec in codecs.items():
            errors = quantizer.quantize(weights, codec).dequantized() - weights
            block = ACTIVATION_BLOCKS.index(self.rewriter.activation_block(kind))
            loss = ((errors @ hessian) * errors).sum(1).mean() * stats.left_by_output_feedback
            losses.append(loss + stats.rounding_losses[block])
        return torch.stack(losses).cpu() * row_weights[-1]
