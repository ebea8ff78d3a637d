"""The jobs behind `effort: best`, each run in a child process."""

import ctypes
import platform
from collections.abc import Callable
from pathlib import Path

import torch

from modelkiln.quantize import sensitivity
from modelkiln.quantize.calibration import calibration_windows
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.inputs import Calibration, Rewrite, Windows
from modelkiln.quantize.kl import WindowLogits, measure_kl
from modelkiln.quantize.rewriter import Rewriter
from modelkiln.quantize.search import Search, check_size
from modelkiln.quantize.solver import Solver
from modelkiln.recipe.keys import AUTO

NewRewriter = Callable[[Rewrite], Rewriter]


def _reuse_freed_memory() -> None:
    """glibc returns each freed activation to the system, and a quarter of the time goes on that."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        # Older versions refuse the larger value, and keep the smaller.
        for size in (2**25, 2**27):
            ctypes.CDLL(None).mallopt(mmap_threshold, size)


def _decoder(calibration: Calibration) -> Decoder:
    _reuse_freed_memory()
    return Decoder(calibration.folder, calibration.trust_remote_code)


def _solver(calibration: Calibration, rewrite: Rewrite, kind: NewRewriter, folder: Path) -> Solver:
    return Solver(_decoder(calibration), kind(rewrite), folder)


def _fixed_size(solver: Solver, rewrite: Rewrite) -> int:
    """`auto` is first laid out in its widest types."""
    return (
        rewrite.beside_bytes
        + solver.rewriter.finish()
        - sum(max(s.values()) for s in solver.sizes().values())
    )


def windows(calibration: Calibration) -> Windows:
    return list(calibration_windows(calibration, _decoder(calibration)).tolist())


def collect_hessians(calibration: Calibration, ids: Windows, folder: Path) -> None:
    sensitivity.collect_hessians(_decoder(calibration), torch.tensor(ids), folder, calibration.seed)


def check_budget(
    calibration: Calibration, rewrite: Rewrite, kind: NewRewriter, folder: Path, max_size: int
) -> None:
    solver = _solver(calibration, rewrite, kind, folder)
    smallest = sum(min(sizes.values()) for sizes in solver.sizes().values())
    check_size(max_size, _fixed_size(solver, rewrite) + smallest)


def solve(
    calibration: Calibration,
    rewrite: Rewrite,
    kind: NewRewriter,
    folder: Path,
    window_logits: WindowLogits,
    scores: Path | None,
) -> dict[str, str]:
    """Writes the artifact, and returns the tensors left to the stock quantizer, with why."""
    solver, target = _solver(calibration, rewrite, kind, folder), rewrite.target
    if target.quant != AUTO:
        solver.solve()
        return solver.left_to_stock()

    search = Search(
        solver.candidates(),
        _fixed_size(solver, rewrite),
        lambda allocation: (
            rewrite.beside_bytes
            + solver.solve_as({name: candidate.type for name, candidate in allocation.items()})
        ),
    )
    if target.max_kl and scores:
        # On the CPU, since the target's device may be on another machine.
        arguments = window_logits, solver.rewriter.runtime_path, "CPU", scores
        search.for_kl(target.max_kl, target.max_size, lambda: measure_kl(*arguments)["kl"])
    elif target.max_size:
        search.for_size(target.max_size)
    return solver.left_to_stock()
