"""Solves an artifact's tensors, one matrix at a time, and prices the types they could have."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

from modelkiln.quantize.budget import Candidate, Candidates
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix
from modelkiln.quantize.cost import solver_threads
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.gptq import GptqQuantizer
from modelkiln.quantize.hessian import HessianStats
from modelkiln.quantize.matching import Matrix, find_matrices
from modelkiln.quantize.rewriter import Rewriter
from modelkiln.stages.children import report_progress

_PRICED_ROWS = 48


@contextmanager
def _matrix_pool(widest: int) -> Iterator[ThreadPoolExecutor]:
    """GPTQ's steps are too small to share among threads, so each thread takes a whole matrix."""
    cores, count = torch.get_num_threads(), solver_threads(widest)
    torch.set_num_threads(max(1, cores // count))
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)


class Solver:
    def __init__(self, decoder: Decoder, rewriter: Rewriter, hessians: Path) -> None:
        self.rewriter, self.hessians, self.device = rewriter, hessians, decoder.device
        self.types = rewriter.lay_out({})
        quantized = (item for item in rewriter.float_tensors() if item[0] in self.types)
        self.matrices = find_matrices(decoder, quantized)

    def _hessian_stats(self, matrix: Matrix) -> HessianStats:
        found = HessianStats.load(self.hessians, matrix.weight_id, self.device)
        return found or HessianStats.unseen(len(matrix.source), matrix.columns, self.device)

    def _each_tensor(self) -> Iterator[tuple[str, list[Matrix]]]:
        done, total = 0, sum(m.source.numel() for ms in self.matrices.values() for m in ms)
        for name, matrices in self.matrices.items():
            report_progress(done, total)
            yield name, matrices
            done += sum(matrix.source.numel() for matrix in matrices)

    def solve(self) -> int:
        """Rewrites what was laid out, and returns its bytes."""
        work = [
            (matrix, codec)
            for name, matrices in self.matrices.items()
            if (codec := self.rewriter.codec(self.types[name], matrices[0].columns))
            for matrix in matrices
        ]
        done, total = 0, sum(len(matrix.rows) * matrix.columns for matrix, _ in work)
        with _matrix_pool(max((matrix.columns for matrix, _ in work), default=1)) as pool:
            for matrix, quantized in pool.map(lambda pair: self._quantize(*pair), work):
                self.rewriter.write(matrix, quantized)
                report_progress(done := done + len(matrix.rows) * matrix.columns, total)
        return self.rewriter.finish()

    def _quantize(self, matrix: Matrix, codec: Codec) -> tuple[Matrix, QuantizedMatrix]:
        quantizer = GptqQuantizer(self._hessian_stats(matrix).damped_hessian())
        weights = matrix.source[matrix.rows].to(self.device)
        return matrix, quantizer.quantize(weights, codec).to("cpu")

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
        candidates, sizes = {}, self.sizes()
        for name, matrices in self._each_tensor():
            codecs = [self.rewriter.codec(kind, matrices[0].columns) for kind in sizes[name]]
            each = [self._losses(matrix, list(filter(None, codecs))) for matrix in matrices]
            losses = torch.stack(each).sum(0).tolist()
            candidates[name] = list(map(Candidate, sizes[name].values(), losses, sizes[name]))
        return candidates

    def _losses(self, matrix: Matrix, codecs: list[Codec]) -> torch.Tensor:
        """Each codec really rounds a sample of rows, drawn by how much they matter."""
        stats = self._hessian_stats(matrix)
        row_weights = stats.row_weights.cpu()[matrix.rows].cumsum(0)
        marks = (torch.arange(_PRICED_ROWS) + 0.5) / _PRICED_ROWS * row_weights[-1]
        weights = matrix.source[matrix.rows[torch.searchsorted(row_weights, marks)]].to(self.device)
        hessian = stats.damped_hessian()
        quantizer = GptqQuantizer(hessian)
        errors = (quantizer.quantize(weights, codec).dequantized() - weights for codec in codecs)
        return (
            torch.stack([((e @ hessian) * e).sum().cpu() for e in errors])
            * row_weights[-1]
            / len(marks)
        )
