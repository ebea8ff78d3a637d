"""Runs the solver's steps as a job, for the files of fixed types or for one under a budget."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import Tensor

from modelkiln.quantize.budget import Allocation
from modelkiln.quantize.calibration_source import CalibrationSource
from modelkiln.quantize.files import SolverFile
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.inputs import (
    LAID_OUT,
    Calibration,
    Layer,
    SolverOutput,
)
from modelkiln.quantize.layers import write_independently, write_outer, write_sequentially
from modelkiln.quantize.pricing import choices_of, priced_choices
from modelkiln.quantize.search import Search
from modelkiln.quantize.writer import Writer
from modelkiln.stages.children import begin_step


def _fill(source: CalibrationSource, groups: list[list[SolverFile]], label: str) -> None:
    """Writes the files' matrices, each file from the layer that it has reached.

    The files of a group share their matrices, and so the results of independent solving.
    """

    def write(
        layer: Layer, problems: LayerProblems, sequential: Callable[[SolverFile], list[Tensor]]
    ) -> None:
        number = -1 if layer is None else layer
        for group in groups:
            due = [file for file in group if file.reached == number]
            write_independently(problems, layer, alone := [f for f in due if not f.is_sequential])
            for file in due:
                file.reach(number + 1, None if file in alone else sequential(file))

    if all(file.reached == len(source.model.layers) for group in groups for file in group):
        return
    source.weigh()
    begin_step(f"{label}: the embedding and the head")
    outer = source.problems(None, {})
    write(None, outer, partial(write_outer, source.model, outer, source.batches))
    del outer
    for run, problems in source.layers(label):
        write(run.index, problems, partial(write_sequentially, run, problems))


def solve(calibration: Calibration, outputs: list[SolverOutput]) -> list[dict[str, str]]:
    """Lays each file out, unless its marker says that it is, and then fills them all in one pass.

    Returns each file's tensors that keep the stock values, with the reason.
    """
    writers = [output.new_writer(output.files) for output in outputs]
    for output, writer in zip(outputs, writers, strict=True):
        if not (output.work / LAID_OUT).exists():
            writer.lay_out({})
    source, files = CalibrationSource.open(calibration), []
    groups: defaultdict[object, list[SolverFile]] = defaultdict(list)
    for output, writer in zip(outputs, writers, strict=True):
        group = groups[writer.unquantized, frozenset(writer.types())]
        file = SolverFile(writer, group[0].tensors if group else source.match(writer), output.work)
        file.make_room()
        (file.work / LAID_OUT).touch()
        group.append(file)
        files.append(file)
    names = ", ".join(output.files.target.variant_name for output in outputs)
    _fill(source, list(groups.values()), f"Solving for {names}")
    return [file.left_to_stock() for file in files]


def smallest_size(calibration: Calibration, output: SolverOutput) -> int:
    """Returns the bytes of the smallest mix of types. It needs no calibration text."""
    _, sizes, fixed_size = choices_of(CalibrationSource.open(calibration), output)
    return fixed_size + sum(min(kinds.values()) for kinds in sizes.values())


def solve_for_budget(
    calibration: Calibration, output: SolverOutput, measure: Callable[[Path], float] | None
) -> dict[str, str]:
    """Searches for the mix of types that meets the budget of `quant: auto`, and writes it.

    `measure` gives a file's KL, and is needed for a KL budget. Returns the tensors that keep the
    stock values, each with the reason.
    """
    source, target = CalibrationSource.open(calibration), output.files.target
    mark = output.work / LAID_OUT
    tensors, sizes, fixed_size = choices_of(source, output)
    writer: Writer = output.new_writer(output.files)
    file = SolverFile(writer, tensors, output.work)

    def write(allocation: Allocation) -> int:
        types = {name: candidate.type for name, candidate in allocation.items()}
        if not mark.exists() or mark.read_text() != json.dumps(types):
            mark.unlink(missing_ok=True)
            file.reach(-1)
            writer.lay_out(types)
        file.make_room()
        mark.write_text(json.dumps(types))
        _fill(source, [[file]], "Solving a mix of types")
        return output.files.beside_bytes + writer.size()

    def measure_mix() -> float:
        assert measure
        begin_step("Measuring that mix against the source")
        return measure(writer.runtime_path)

    search = Search(priced_choices(source, file, sizes), fixed_size, write)
    if target.max_kl:
        search.for_kl(target.max_kl, target.max_size, measure_mix)
    elif target.max_size:
        search.for_size(target.max_size)
    return file.left_to_stock()
