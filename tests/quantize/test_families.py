"""Each family is converted for real, solved, and scored through its runtime."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

import modelkiln
from modelkiln.common.gguf_types import FILE_TYPES
from modelkiln.formats.gguf import jobs as gguf_jobs
from modelkiln.formats.gguf import toolchain
from modelkiln.formats.gguf.quantize import quantize
from modelkiln.formats.gguf.writer import GgufWriter
from modelkiln.formats.openvino import jobs as openvino_jobs
from modelkiln.formats.openvino.writer import OpenVinoWriter
from modelkiln.quantize import calibration_source, hessian, steps
from modelkiln.quantize.files import SolverFile
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.inputs import (
    BATCH,
    LAID_OUT,
    Calibration,
    SolverOutput,
    UnsolvableError,
    WeightFiles,
)
from modelkiln.quantize.matching import find_matrices, source_matrices
from modelkiln.quantize.sensitivity import SensitivityPass
from modelkiln.quantize.stats import stats_folder
from modelkiln.quantize.streams import first_hidden, source_layers
from modelkiln.recipe.model import Target
from modelkiln.source.describe_model import describe_model
from modelkiln.source.model import SourceModel
from modelkiln.stages.children import JobRunner
from modelkiln_serve.model.gguf_header import read_gguf
from tests.support.families import make_family
from tests.support.logits import window_logits
from tests.support.sources import spec_of
from tests.support.tiny import edit_weights, make_tiny_model
from tests.support.verdicts import gate_of

pytestmark = pytest.mark.slow

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": False},
    "granite": {"attention_bias": True, "mlp_bias": True, "residual_multiplier": 0.5},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16},
    "phi3": {},
    "mixtral": EXPERTS,
    "gpt2": {"n_ctx": 512},
}
# Few distinct tokens make the inputs correlated, as those of a trained model are.
WINDOWS = torch.randint(100, 124, (36, 32), generator=torch.Generator().manual_seed(0))
CALIBRATION, SCORED = WINDOWS[:32], WINDOWS[32:]


def writer_for(quant, source, folder, **keys):
    workers, target, info = (
        JobRunner(folder / "log"),
        Target(quant=quant, **keys),
        describe_model(source, False),
    )
    if target.format == "gguf":
        floats = folder / "floats.gguf"
        arguments = toolchain.converter_folder(), source, floats, info
        workers.run(partial(gguf_jobs.converter.convert, *arguments), "converting")
        return GgufWriter(WeightFiles(floats, folder / "solved.gguf", target))
    arguments = source, folder / "floats", info, False, False
    workers.run(partial(openvino_jobs.exporter.trace, *arguments), "converting")
    shutil.copytree(folder / "floats", folder / "solved", ignore=shutil.ignore_patterns("*.bin"))
    paths = (folder / part / "openvino_model.xml" for part in ("floats", "solved"))
    return OpenVinoWriter(
        WeightFiles(*paths, target.model_copy(update={"group_size": 32, "ratio": 1.0}))
    )


def solve(source, writer, work, laid_out=False):
    work.mkdir(exist_ok=True)
    if laid_out:
        (work / LAID_OUT).touch()
    files = WeightFiles(writer.unquantized, writer.output, writer.target)
    calibration = Calibration(spec_of(source), CALIBRATION.tolist(), 0, work)
    return steps.solve(calibration, [SolverOutput(files, type(writer), work)])[0]


def with_stock_values(writer):
    writer.lay_out({})
    writer.make_room(())
    return writer


def divergence(source, writer):
    with torch.no_grad():
        expected = SourceModel.open(spec_of(source)).module(SCORED).logits.log_softmax(-1)
    logits = np.stack(list(window_logits(writer.runtime_path, SCORED.tolist())))
    return (expected.exp() * (expected - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize(
    ("family", "quant"),
    [(family, "Q4_0") for family in FAMILIES] + [(f, "int4") for f in ("phi3", "mixtral", "gpt2")],
)
def test_every_matrix_is_found_and_the_model_gets_closer_to_its_source(family, quant, tmp_path):
    source = make_tiny_model(tmp_path / "tiny", family, **FAMILIES[family])
    writer = with_stock_values(writer_for(quant, source, tmp_path))
    size, stock = writer.size(), divergence(source, writer)
    assert solve(source, writer, work := tmp_path / "work", laid_out=True) == {}
    assert writer.size() == size
    assert divergence(source, writer) < 0.7 * stock
    assert not list(work.glob("inputs-*")), "each layer's inputs are dropped"


def test_equal_matrices_that_an_ir_stores_once_are_solved_apart(tmp_path):
    first, second = (f"model.layers.{n}.mlp.down_proj.weight" for n in (0, 1))
    source = make_tiny_model(tmp_path / "tiny")
    edit_weights(source, lambda tensors: tensors.update({second: tensors[first].clone()}))
    writer = with_stock_values(writer_for("int4", source, tmp_path))
    size, stock = writer.size(), divergence(source, writer)
    solve(source, writer, tmp_path / "work", laid_out=True)
    assert writer.size() > size
    assert divergence(source, writer) < 0.7 * stock


def test_what_the_solver_leaves_has_the_stock_quantizers_bytes(tmp_path, monkeypatch):
    source, left = make_tiny_model(tmp_path / "tiny", "llama"), "blk.1.ffn_up.weight"
    monkeypatch.setattr(
        calibration_source,
        "find_matrices",
        lambda model, found: find_matrices(model, (t for t in found if t[0] != left)),
    )
    writer = writer_for("Q4_0", source, tmp_path)
    assert list(solve(source, writer, tmp_path)) == [left]
    quantize(writer.unquantized, tmp_path / "stock.gguf", FILE_TYPES["Q4_0"].number)

    ours, stock = writer.output.read_bytes(), (tmp_path / "stock.gguf").read_bytes()
    spans = {t.name: slice(t.offset, t.offset + t.size) for t in read_gguf(writer.output).tensors}
    same = {name for name, span in spans.items() if ours[span] == stock[span]}
    assert same == {left} | (spans.keys() - writer.types().keys())
    assert len(ours) == len(stock)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_hybrid_is_solved_too(family, tmp_path):
    source = make_family(tmp_path / "tiny", family)
    kl = {}
    for effort, text in {"fast": {}, "best": {"calibration": {"tokens": 2048}}}.items():
        target = {"quant": "Q4_0", "effort": effort} | text
        settings = {"targets": [target], "gates": {"skip": ["behaviour", "tasks"], "max_kl": 2}}
        report = modelkiln.export(source, out=tmp_path / effort, settings=settings)
        kl[effort] = gate_of(report, "quality").figures["kl"]

    assert kl["best"] < kl["fast"]


def test_no_batch_pauses_after_a_recurrent_layers_scan(tmp_path):
    model = SourceModel.open(spec_of(make_family(tmp_path / "tiny", "nemotron_h")))
    paused = [
        each.parameter.split(".")[-2]
        for run in source_layers(model, [SCORED])
        for each in run.dense_modules([SCORED[..., None]])
    ]
    assert "in_proj" in paused and "out_proj" not in paused


def test_layers_that_share_keys_are_solved_in_turn(tmp_path):
    source = make_family(tmp_path / "tiny", "gemma4_text", num_kv_shared_layers=2)
    model, batches = SourceModel.open(spec_of(source)), [SCORED]
    gradients = SensitivityPass(model, SCORED, tmp_path, 0)
    gradients.forward()
    assert list(gradients.backward()) == [1, 2, 3, 4]
    assert len(list(tmp_path.glob("layer-*/*q_proj*-None*"))) == 4

    def inputs(is_rerun):
        found = []
        for run in source_layers(model, batches):
            found += [each[0] for each in run.inputs.values()]
            if is_rerun:
                run.rerun([first_hidden(model, SCORED + 1)], {}, lambda *_: None)
        return found

    assert all(map(torch.equal, inputs(False), inputs(True))), "the source keeps its own keys"


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_experts_that_no_token_reaches_get_their_layers_hessian(family, tmp_path):
    model = SourceModel.open(spec_of(make_family(tmp_path / "tiny", family)))
    gradients = SensitivityPass(model, window := SCORED[:1, :2], tmp_path, 0)
    gradients.forward()
    list(gradients.backward())
    run, sources = next(layers := source_layers(model, [window[:, :1]])), source_matrices(model, 0)
    problems = LayerProblems(sources, run.inputs, stats_folder(tmp_path, 0), 1, 1, model.device)
    unreached = [each for each in sources if each.expert is not None and each not in run.inputs]
    assert unreached
    for each in unreached:
        importance = problems.of(each).hessian.diagonal()
        assert importance.max() > 2 * importance.median() > 0
    layers.close()


def test_the_layers_hessian_hardly_changes_a_busy_expert(tmp_path, monkeypatch):
    model = SourceModel.open(spec_of(make_family(tmp_path / "tiny", "mixtral")))
    gradients = SensitivityPass(model, CALIBRATION, tmp_path, 0)
    gradients.forward()
    list(gradients.backward())
    run = next(layers := source_layers(model, list(CALIBRATION.split(BATCH))))
    sources, folder = source_matrices(model, 0), stats_folder(tmp_path, 0)
    problems = LayerProblems(sources, run.inputs, folder, 32, 1, model.device)
    experts = (each for each in run.inputs if each.expert is not None)
    busiest = max(experts, key=lambda each: sum(map(len, run.inputs[each])))
    pooled = problems.of(busiest).hessian
    monkeypatch.setattr(hessian, "_COLUMNS_PER_SHARED_TOKEN", 10**6)
    alone = problems.of(busiest).hessian
    assert 0 < (pooled - alone).norm() < 0.1 * alone.norm()
    layers.close()


def test_making_up_for_earlier_matrices_beats_solving_each_alone(tmp_path, monkeypatch):
    source = make_tiny_model(tmp_path / "tiny", "llama")
    solve(source, writer := writer_for("Q4_0", source, tmp_path), tmp_path / "in turn")
    sequential = divergence(source, writer)
    monkeypatch.setattr(SolverFile, "is_sequential", False)
    solve(source, writer, tmp_path / "alone")
    assert sequential < 0.9 * divergence(source, writer)


def test_a_model_that_runs_a_layer_twice_is_found_unsolvable(tiny_source, tmp_path):
    model = SourceModel.open(spec_of(tiny_source))
    model.module.model.layers[1] = model.module.model.layers[0]
    with pytest.raises(UnsolvableError, match="once"):
        SensitivityPass(model, SCORED, tmp_path, 0).forward()
