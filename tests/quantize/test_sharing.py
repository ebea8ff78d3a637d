"""Files that are solved together share their pass, factors and results."""

from dataclasses import replace

import pytest
import torch

from modelkiln.formats.gguf.blocks import LAYOUTS
from modelkiln.quantize import solver, steps
from modelkiln.quantize.hessian import Problem
from modelkiln.quantize.inputs import Calibration, SolverOutput, WeightFiles
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.quantize.solver import MatrixSolver, TensorType
from modelkiln.quantize.stats import Sensitivity
from modelkiln.recipe.model import Target
from tests.quantize.test_families import CALIBRATION, writer_for
from tests.quantize.test_resuming import counted
from tests.support.sources import spec_of


def test_a_matrix_is_solved_once_in_each_type_and_factored_once_for_each_order(monkeypatch):
    weights = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    matrix = Matrix("a", 0, WeightId("a"), torch.arange(8), 256, 0)
    problem = Problem(weights, torch.eye(256), Sensitivity(torch.ones(8)))
    layer = MatrixSolver([matrix], lambda _: problem, torch.device("cpu"))
    names = ["Q4_K", "Q6_K", "Q5_K", "Q6_K"]
    files = [{"a": TensorType(name, LAYOUTS[name][0])} for name in names]
    alone = [next(layer.solve(types)).quantized.dequantized() for types in files]
    factored = counted(monkeypatch, solver, "GptqQuantizer")
    solved = list(layer.solve(*files))
    assert sorted(each.files for each in solved) == [[0], [1, 3], [2]]
    assert len(factored) == 2
    for each in solved:
        assert torch.equal(each.quantized.dequantized(), alone[each.files[0]])


@pytest.mark.slow
def test_a_file_whose_work_was_lost_gets_its_layers_again(tiny_source, tmp_path, monkeypatch):
    writer = writer_for("Q4_0", tiny_source, tmp_path)
    files = WeightFiles(writer.unquantized, writer.output, writer.target)

    def solve(name, *quants, lost=None):
        outputs = []
        for quant in quants:
            (work := tmp_path / f"{name}-{quant}-{quant == lost}").mkdir(exist_ok=True)
            own = replace(files, output=work / "solved.gguf", target=Target(quant=quant))
            outputs.append(SolverOutput(own, type(writer), work))
        (folder := tmp_path / name).mkdir(exist_ok=True)
        steps.solve(Calibration(spec_of(tiny_source), CALIBRATION.tolist(), 0, folder), outputs)
        return [output.files.output.read_bytes() for output in outputs]

    expected = solve("one", "Q4_0") + solve("other", "Q5_0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        counted(patch, steps, "write_sequentially", interrupt_at=2)
        solve("both", "Q4_0", "Q5_0")
    assert solve("both", "Q4_0", "Q5_0", lost="Q5_0") == expected
