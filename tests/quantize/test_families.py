"""Each family is converted for real, solved, and scored through its runtime."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

import modelkiln
from modelkiln.common.gguf_types import FILE_TYPES
from modelkiln.formats import BACKENDS
from modelkiln.formats.gguf import jobs as gguf_jobs
from modelkiln.formats.gguf import toolchain
from modelkiln.formats.gguf.quantize import quantize
from modelkiln.formats.gguf.rewriter import GgufRewriter
from modelkiln.formats.openvino import jobs as openvino_jobs
from modelkiln.formats.openvino.rewriter import OpenVinoRewriter
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.inputs import Rewrite
from modelkiln.quantize.layerwise import LayerwiseRunner
from modelkiln.quantize.sensitivity import collect_hessians
from modelkiln.quantize.solver import Solver
from modelkiln.recipe.model import Target
from modelkiln.source.describe_model import describe_model
from modelkiln.stages.children import JobRunner
from modelkiln_serve.model.gguf_header import read_gguf
from tests.support.families import make_family
from tests.support.tiny import make_tiny_model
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


def rewriter_for(quant, source, folder):
    workers, target, info = (
        JobRunner(folder / "log"),
        Target(quant=quant),
        describe_model(source, False),
    )
    if target.format == "gguf":
        floats = folder / "floats.gguf"
        arguments = toolchain.converter_folder(), source, floats, info
        workers.run(partial(gguf_jobs.converter.convert, *arguments), "converting")
        return GgufRewriter(Rewrite(floats, folder / "solved.gguf", target))
    arguments = source, folder / "floats", info, False, False
    workers.run(partial(openvino_jobs.exporter.trace, *arguments), "converting")
    shutil.copytree(folder / "floats", folder / "solved", ignore=shutil.ignore_patterns("*.bin"))
    paths = (folder / part / "openvino_model.xml" for part in ("floats", "solved"))
    return OpenVinoRewriter(
        Rewrite(*paths, target.model_copy(update={"group_size": 32, "ratio": 1.0}))
    )


def divergence(decoder, rewriter):
    with torch.no_grad(), decoder.streaming():
        source = decoder.model(SCORED.to(decoder.device)).logits.float().log_softmax(-1).cpu()
    window_logits = BACKENDS[rewriter.target.format].runtime_jobs.window_logits
    logits = np.stack(list(window_logits(rewriter.runtime_path, "CPU", SCORED.tolist())))
    return (source.exp() * (source - torch.from_numpy(logits).log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize(
    ("family", "quant"),
    [(family, "Q4_0") for family in FAMILIES] + [(f, "int4") for f in ("phi3", "mixtral", "gpt2")],
)
def test_every_matrix_is_found_and_the_model_gets_closer_to_its_source(family, quant, tmp_path):
    decoder = Decoder(source := make_tiny_model(tmp_path / "tiny", family, **FAMILIES[family]))
    rewriter = rewriter_for(quant, source, tmp_path)
    collect_hessians(decoder, CALIBRATION, tmp_path, seed=0)
    solver = Solver(decoder, rewriter, tmp_path)
    rewriter.fill_in(())
    size, stock = rewriter.finish(), divergence(decoder, rewriter)
    assert solver.left_to_stock() == {}
    assert solver.solve() == size
    solved = divergence(decoder, rewriter)
    assert solved < 0.7 * stock


def test_what_the_solver_leaves_has_the_stock_quantizers_bytes(tmp_path):
    decoder = Decoder(source := make_tiny_model(tmp_path / "tiny", "llama"))
    solver = Solver(decoder, rewriter := rewriter_for("Q4_0", source, tmp_path), tmp_path)
    del solver.matrices[left := "blk.1.ffn_up.weight"]
    solver.solve()
    quantize(rewriter.unquantized, tmp_path / "stock.gguf", FILE_TYPES["Q4_0"].number)

    ours, stock = rewriter.output.read_bytes(), (tmp_path / "stock.gguf").read_bytes()
    spans = {t.name: slice(t.offset, t.offset + t.size) for t in read_gguf(rewriter.output).tensors}
    same = {name for name, span in spans.items() if ours[span] == stock[span]}
    assert left in same and same == spans.keys() - solver.matrices.keys()
    assert len(ours) == len(stock)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_hybrid_is_solved_too(family, tmp_path):
    source = make_family(tmp_path / "tiny", family)
    kl = {}
    for effort, text in {"fast": {}, "best": {"calibration": {"tokens": 2048}}}.items():
        target = {"quant": "Q4_0", "effort": effort} | text
        settings = {"targets": [target], "gates": {"skip": ["behaviour"], "max_kl": 2}}
        report = modelkiln.export(source, out=tmp_path / effort, settings=settings)
        kl[effort] = gate_of(report, "quality").figures["kl"]

    assert kl["best"] < kl["fast"]


def test_layers_run_apart_give_the_models_own_logits_where_they_share_keys(tmp_path):
    decoder = Decoder(make_family(tmp_path / "tiny", "gemma4_text", num_kv_shared_layers=2))
    assert decoder.config.num_kv_shared_layers and decoder.config.hidden_size_per_layer_input
    runner = LayerwiseRunner(decoder, CALIBRATION[0])
    with torch.no_grad(), decoder.loaded(decoder.model.parameters()):
        hidden = [runner.embed(*batch) for batch in enumerate(SCORED.split(1))]
        for index in range(len(decoder.layers)):
            hidden = [runner.run(index, *batch) for batch in enumerate(hidden)]
        apart, whole = torch.cat(list(map(runner.logits, hidden))), decoder.model(SCORED).logits
    assert (apart - whole).norm() < 0.05 * whole.norm()
