"""Runs the solver as a job, and hands the matrices that it yields to each file's writer."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from modelkiln.quantize.budget import Allocation, Candidate, Candidates
from modelkiln.quantize.hessian import stats_folder
from modelkiln.quantize.inputs import LAID_OUT, Calibration, Layer, SolverOutput
from modelkiln.quantize.matching import Matrix, find_matrices
from modelkiln.quantize.search import Search
from modelkiln.quantize.sensitivity import HessianPass, dropped_layers
from modelkiln.quantize.solver import LayerSolver, TensorType
from modelkiln.quantize.writer import Writer
from modelkiln.source.model import SourceModel
from modelkiln.stages.children import begin_step, report_progress

Matches = dict[str, list[Matrix]]
"""For each of a file's tensors that the source has, its matrices."""


@dataclass(frozen=True)
class _Source:
    """The source, with the text that calibrates on it."""

    model: SourceModel
    calibration: Calibration

    @classmethod
    def open(cls, calibration: Calibration) -> "_Source":
        return cls(SourceModel.open(calibration.source, exact=False), calibration)

    def match(self, writer: Writer) -> Matches:
        quantized = writer.types()
        return find_matrices(self.model, (t for t in writer.float_tensors() if t[0] in quantized))

    def layers(self, label: str) -> Iterator[Layer]:
        """Yields each layer, collecting its Hessians first unless they were kept."""
        text, count = self.calibration, len(self.model.layers)
        hessians = HessianPass(self.model, torch.tensor(text.windows), text.hessians, text.seed)
        if not hessians.is_collected:
            begin_step("Running the calibration text through the source")
            hessians.forward()
        begin_step(f"{label}, layer by layer")
        report_progress(0, count)
        for done, layer in enumerate(hessians.backward(), 1):
            if layer is None:
                begin_step(f"{label}: the embedding and the head")
            yield layer
            if layer is not None:
                report_progress(done, count)

    def solver(self, layer: Layer, tensors: Matches) -> LayerSolver:
        matrices = [matrix for each in tensors.values() for matrix in each]
        return LayerSolver.of(self.model, layer, matrices, self.calibration.hessians)


@dataclass
class _File:
    """A file that is being made, and the match between its matrices and the source's."""

    writer: Writer
    tensors: Matches
    work: Path
    types: dict[str, TensorType] = field(default_factory=dict)
    """The type of each tensor that the solver will write. `make_room` sets them."""

    def mark(self, layer: Layer) -> Path:
        """Returns the marker file that says that this layer is written."""
        return self.work / f"written-{layer}"

    def _type(self, tensor: str, name: str) -> TensorType | None:
        codec = self.writer.codec(name, self.tensors[tensor][0].columns)
        return TensorType(name, codec, self.writer.activation_block(name)) if codec else None

    def make_room(self) -> None:
        """Readies the tensors whose types, as the file is laid out now, the solver can write."""
        kinds = self.writer.types()
        self.types = {
            name: kind for name in self.tensors if (kind := self._type(name, kinds[name]))
        }
        self.writer.make_room(self.types)

    def left_to_stock(self) -> dict[str, str]:
        """Gives the reason for each tensor that keeps the stock quantizer's values."""
        return {
            name: f"the solver cannot write {kind}"
            if name in self.tensors
            else "the converter changed their values"
            for name, kind in self.writer.types().items()
            if name not in self.types
        }

    def sizes(self) -> dict[str, dict[str, int]]:
        """Gives, for each tensor, the bytes of each type that `auto` may give it."""
        return {
            name: self.writer.choices(sum(len(m.rows) for m in matrices), matrices[0].columns)
            for name, matrices in self.tensors.items()
        }

    def candidates(self, source: _Source) -> Candidates:
        sizes = self.sizes()
        choices = {
            name: [kind for each in kinds if (kind := self._type(name, each))]
            for name, kinds in sizes.items()
        }
        losses = {name: torch.zeros(len(kinds)) for name, kinds in sizes.items()}
        for layer in source.layers("Pricing the types"):
            for matrix, each in source.solver(layer, self.tensors).losses(choices):
                losses[matrix.tensor] += each
        return {
            name: [
                Candidate(size, loss, kind, self.writer.step_time(name, kind))
                for (kind, size), loss in zip(kinds.items(), losses[name].tolist(), strict=True)
            ]
            for name, kinds in sizes.items()
        }


def _write_layer(solver: LayerSolver, files: list[_File]) -> None:
    for matrix, quantized, takers in solver.solve(*(file.types for file in files)):
        for index in takers:
            files[index].writer.write(matrix, quantized)


def solve(calibration: Calibration, outputs: list[SolverOutput]) -> list[dict[str, str]]:
    """Requantizes the files' tensors with GPTQ, in one pass over the source.

    1. Lay each file out, unless its marker says that it is.
    2. For each layer: collect its Hessians, solve and write it for every file, drop the Hessians.

    Returns each file's tensors that keep the stock values, with the reason.
    """
    writers = [output.new_writer(output.files) for output in outputs]
    for output, writer in zip(outputs, writers, strict=True):
        if not (output.work / LAID_OUT).exists():
            writer.lay_out({})
    source, files = _Source.open(calibration), []
    # Files that quantize the same tensors of one conversion share their matrices, and so results.
    groups: defaultdict[object, list[_File]] = defaultdict(list)
    for output, writer in zip(outputs, writers, strict=True):
        group = groups[writer.unquantized, frozenset(writer.types())]
        file = _File(writer, group[0].tensors if group else source.match(writer), output.work)
        file.make_room()
        (file.work / LAID_OUT).touch()
        group.append(file)
        files.append(file)

    # The cache may have lost one file's work, and kept a pass that has gone beyond its layers.
    dropped = dropped_layers(source.model, calibration.hessians)
    if not all(file.mark(layer).exists() for file in files for layer in dropped):
        shutil.rmtree(calibration.hessians)
        calibration.hessians.mkdir()
    names = ", ".join(output.files.target.variant_name for output in outputs)
    # The layer None comes last, so a file that has it is complete.
    is_done = all(file.mark(None).exists() for file in files)
    for layer in () if is_done else source.layers(f"Solving for {names}"):
        for group in groups.values():
            if unwritten := [file for file in group if not file.mark(layer).exists()]:
                _write_layer(source.solver(layer, group[0].tensors), unwritten)
            for file in unwritten:
                file.mark(layer).touch()
        if not calibration.keeps_hessians:
            shutil.rmtree(stats_folder(calibration.hessians, layer), ignore_errors=True)
    return [file.left_to_stock() for file in files]


def _widest_mix(calibration: Calibration, output: SolverOutput) -> tuple[_Source, _File, int]:
    """Lays the file out in its widest types, and counts the bytes that no choice changes."""
    (writer := output.new_writer(output.files)).lay_out({})
    source = _Source.open(calibration)
    file = _File(writer, source.match(writer), output.work)
    writer.make_room(file.tensors)
    widest = sum(max(kinds.values()) for kinds in file.sizes().values())
    return source, file, output.files.beside_bytes + writer.size() - widest


def smallest_size(calibration: Calibration, output: SolverOutput) -> int:
    """Returns the bytes of the smallest mix of types. It needs no calibration text."""
    _, file, fixed_size = _widest_mix(calibration, output)
    return fixed_size + sum(min(kinds.values()) for kinds in file.sizes().values())


def solve_for_budget(
    calibration: Calibration, output: SolverOutput, measure: Callable[[Path], float] | None
) -> dict[str, str]:
    """Searches for the mix of types that meets the budget of `quant: auto`, and writes it.

    `measure` gives a file's KL, and is needed for a KL budget. Returns the tensors that keep the
    stock values, each with the reason.
    """
    source, file, fixed_size = _widest_mix(calibration, output)
    writer, target = file.writer, output.files.target

    def write(allocation: Allocation) -> int:
        writer.lay_out({name: candidate.type for name, candidate in allocation.items()})
        file.make_room()
        for layer in source.layers("Solving a mix of types"):
            _write_layer(replace(source.solver(layer, file.tensors), remembers=True), [file])
        return output.files.beside_bytes + writer.size()

    def measure_mix() -> float:
        assert measure
        begin_step("Measuring that mix against the source")
        return measure(writer.runtime_path)

    search = Search(file.candidates(source), fixed_size, write)
    if target.max_kl:
        search.for_kl(target.max_kl, target.max_size, measure_mix)
    elif target.max_size:
        search.for_size(target.max_size)
    return file.left_to_stock()
