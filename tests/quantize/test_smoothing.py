"""Large channels move from a norm into its matrices only where the function stays the same."""

from dataclasses import replace

import pytest
import torch

from modelkiln.formats import BACKENDS
from modelkiln.formats.gguf.writer import GgufWriter
from modelkiln.quantize import calibration_source
from modelkiln.quantize.checkpoints import load_checkpoint
from modelkiln.quantize.inputs import WeightFiles
from modelkiln.quantize.matching import find_matrices
from modelkiln.quantize.sensitivity import SensitivityPass
from modelkiln.source.model import SourceModel
from tests.quantize.test_families import EXPERTS, SCORED, divergence, solve, writer_for
from tests.support.sources import spec_of
from tests.support.tiny import edit_weights, make_tiny_model

pytestmark = pytest.mark.slow

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 49152}


def with_large_channels(folder, **config):
    """Makes two channels of each norm 100 times as large, and their weights as much smaller."""

    def edit(tensors):
        chance = torch.Generator().manual_seed(0)
        for name, values in tensors.items():
            if name.endswith("norm.weight"):
                values *= 0.75 + torch.rand(values.shape, generator=chance) / 2
                values[[3, 200]] *= 100
            elif not name.endswith(("o_proj.weight", "down_proj.weight", "embed_tokens.weight")):
                values[:, [3, 200]] /= 100

    edit_weights(source := make_tiny_model(folder, "llama", **WIDE, **config), edit)
    return source


def rescaled(writer):
    written = GgufWriter(WeightFiles(writer.output, writer.output, writer.target)).norms()
    return {name for name, values in writer.norms().items() if not values.equal(written[name])}


def test_best_loses_less_to_the_runtimes_rounding_and_the_default_keeps_its_norms(tmp_path):
    source = with_large_channels(tmp_path / "tiny", tie_word_embeddings=False)
    solve(source, best := writer_for("Q6_K", source, tmp_path, effort="best"), tmp_path / "best")
    files = WeightFiles(best.unquantized, tmp_path / "default.gguf", best.target)
    plain = GgufWriter(replace(files, target=best.target.model_copy(update={"effort": "auto"})))
    solve(source, plain, tmp_path / "default")
    assert rescaled(best) == best.norms().keys()
    assert not rescaled(plain)
    assert "LoRA" in BACKENDS["gguf"].solver_note(replace(files, output=best.output))
    assert not BACKENDS["gguf"].solver_note(files)
    assert divergence(source, best) < 0.5 * divergence(source, plain)


def test_a_norm_stays_that_feeds_a_tied_head_or_a_matrix_left_to_stock(tmp_path, monkeypatch):
    source = with_large_channels(tmp_path / "tiny", tie_word_embeddings=True)
    monkeypatch.setattr(
        calibration_source,
        "find_matrices",
        lambda model, found: find_matrices(model, (t for t in found if "ffn_up" not in t[0])),
    )
    solve(source, writer := writer_for("Q6_K", source, tmp_path, effort="best"), tmp_path / "work")
    assert rescaled(writer) == {"blk.0.attn_norm.weight"}


def test_a_norm_whose_output_has_another_use_is_not_listed(tmp_path):
    model = SourceModel.open(spec_of(make_tiny_model(tmp_path / "tiny", "mixtral", **EXPERTS)))
    model.layers[1].self_attn.register_forward_hook(
        lambda _, __, given, result: (result[0] + given["hidden_states"], *result[1:]),
        with_kwargs=True,
    )
    gradients = SensitivityPass(model, SCORED, tmp_path, 0)
    gradients.forward()
    list(gradients.backward())
    (fed,), others = (load_checkpoint(tmp_path / f"layer-{n}/norms.safetensors") for n in (0, 1))
    assert [name.split(".")[-2] for name in fed.split()] == ["k_proj", "q_proj", "v_proj"]
    assert not others


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_that_equals_the_embedding_is_not_taken_for_it(is_tied, tmp_path):
    source = make_tiny_model(tmp_path / "tiny", "llama", tie_word_embeddings=is_tied)
    table = "model.embed_tokens.weight"
    edit_weights(source, lambda tensors: tensors.update({"lm_head.weight": tensors[table].clone()}))
    model = SourceModel.open(spec_of(source))
    values = model.stored(model.module.get_parameter(table))
    found = find_matrices(model, [("output.weight", values), ("token_embd.weight", values)])
    head = table if is_tied else "lm_head.weight"
    assert [each.weight_id.parameter for (each,) in found.values()] == [head, table]
