"""Lists the types that `quant: auto` may give each tensor, with their bytes and their loss."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from modelkiln.quantize.budget import Candidate, Candidates
from modelkiln.quantize.calibration_source import CalibrationSource
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.files import Matches, SolverFile
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.inputs import Layer, SolverOutput
from modelkiln.quantize.solver import MatrixSolver
from modelkiln.stages.cache import key_of
from modelkiln.stages.children import begin_step

Sizes = dict[str, dict[str, int]]
"""For each tensor, the bytes of each type that `auto` may give it."""


def choices_of(source: CalibrationSource, output: SolverOutput) -> tuple[Matches, Sizes, int]:
    """Lists the tensors that `auto` chooses for, and counts the bytes that no choice changes.

    It lays a scratch file out in the widest types, since the output may hold work to resume.
    """
    with TemporaryDirectory(dir=output.work) as scratch:
        files = replace(output.files, output=Path(scratch, output.files.output.name))
        (writer := output.new_writer(files)).lay_out({})
        writer.make_room(tensors := source.match(writer))
        sizes = {
            name: writer.choices(sum(len(m.rows) for m in matrices), matrices[0].columns)
            for name, matrices in tensors.items()
        }
        widest = sum(max(kinds.values()) for kinds in sizes.values())
        return tensors, sizes, files.beside_bytes + writer.size() - widest


def _losses(source: CalibrationSource, file: SolverFile, sizes: Sizes) -> dict[str, Tensor]:
    """Estimates the KL that each choice adds, on the weighed windows and on the source's inputs.

    Every choice is priced as smoothed where it can be, though the finest types may not be.
    """
    choices = {
        name: [kind for each in kinds if (kind := file.type_of(name, each))]
        for name, kinds in sizes.items()
    }
    file = replace(file, types={name: kinds[0] for name, kinds in choices.items()})
    losses = {name: torch.zeros(len(kinds)) for name, kinds in sizes.items()}

    def price(layer: Layer, problems: LayerProblems) -> None:
        norms = file.norms(problems, layer)
        smoothing = {each: norm.scales(problems) for norm in norms for each in norm.feeds}
        solver = MatrixSolver(file.matrices(layer), problems.of, problems.device, problems.dtype)
        for matrix, each in solver.losses(choices, smoothing):
            losses[matrix.tensor] += each

    source.weigh()
    source = replace(source, windows=source.windows[: source.weighed])
    begin_step("Pricing the types: the embedding and the head")
    price(None, source.problems(None, {}))
    for run, problems in source.layers("Pricing the types"):
        price(run.index, problems)
    return losses


def priced_choices(source: CalibrationSource, file: SolverFile, sizes: Sizes) -> Candidates:
    """Prices the choices. Other budgets with the same choices share the prices."""
    prices = source.calibration.folder / f"prices-{key_of(sizes, 'weights')}.safetensors"
    if not prices.exists():
        save_checkpoint(prices, _losses(source, file, sizes))
    losses = load_checkpoint(prices)
    return {
        name: [
            Candidate(size, loss, kind, file.writer.step_time(name, kind))
            for (kind, size), loss in zip(kinds.items(), losses[name].tolist(), strict=True)
        ]
        for name, kinds in sizes.items()
    }
