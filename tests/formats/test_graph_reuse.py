"""A fine-tune cast in an earlier model's graph equals its own full export."""

import shutil
from functools import partial

import numpy as np
import pytest

import modelkiln
from modelkiln.formats.openvino import graph_template, jobs
from modelkiln.formats.openvino.ir import read_graph
from modelkiln.source.describe_model import describe_model
from modelkiln.stages.children import JobRunner
from tests.support.tiny import edit_json, edit_weights, make_tiny_model
from tests.support.verdicts import Recorder, snapshot

pytestmark = pytest.mark.slow

FAMILIES = {
    "qwen2": {"intermediate_size": 192},
    "gemma2": {"head_dim": 32, "intermediate_size": 192},
}


def export(source, out, **options):
    """The artifact's files, without those that tell the time."""
    settings = {"gates.skip": ["tokenizer", "quality"]}
    report = modelkiln.export(
        source, out=out, effort="fast", defer_smoke=True, settings=settings, **options
    )
    files = snapshot(report.artifacts[0].path)
    del files["modelkiln.json"], files["README.md"]
    return report.artifacts[0].reused, files


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fine_tune_equals_its_full_export(family, tmp_path):
    base, tuned = (
        make_tiny_model(tmp_path / f"m{seed}", family, seed, **FAMILIES[family]) for seed in (1, 2)
    )
    edit_json(tuned / "config.json", use_cache=False, pad_token_id=0, transformers_version="4.50")
    export(base, tmp_path / "base")
    reused, cast = export(tuned, tmp_path / "cast")
    traced_reused, traced = export(tuned, tmp_path / "traced", reuse=False)
    assert "graph" in reused and not traced_reused
    assert [name for name in traced if cast[name] != traced[name]] == []
    assert cast.keys() == traced.keys() >= {"openvino_model.bin", "openvino_model.xml"}


def test_weights_that_would_change_the_graph_are_traced(tiny_repository, source_copy, tmp_path):
    edit_weights(source_copy, lambda tensors: tensors["model.norm.weight"].fill_(1))
    progress = Recorder()
    assert "graph" not in export(source_copy, tmp_path, progress=progress)[0]
    assert any("model.norm.weight holds one repeated value" in note for note in progress.notes)


def test_another_config_is_traced(tiny_repository, source_copy, tmp_path):
    edit_json(source_copy / "config.json", rms_norm_eps=0.001)
    assert "graph" not in export(source_copy, tmp_path)[0]


@pytest.fixture(scope="module")
def traced(tiny_source, tmp_path_factory):
    folder, info = tmp_path_factory.mktemp("traced"), describe_model(tiny_source, False)
    job = partial(jobs.exporter.trace, tiny_source, folder, info, False, False)
    JobRunner(folder / "log").run(job, "tracing")
    return folder, info


def test_a_constant_that_no_tensor_accounts_for_gives_no_template(traced, tiny_source, tmp_path):
    folder, info = shutil.copytree(traced[0], tmp_path / "ir"), traced[1]
    assert graph_template.extract_template(tmp_path / "good", tiny_source, info, folder) is None
    graph = read_graph(folder / "openvino_model.xml")
    matrix = next(constant for constant in graph.constants if "down_proj" in constant.name)
    data = np.memmap(graph.weights, np.uint8)
    data[matrix.offset + matrix.size - 2] ^= 1
    data.flush()
    assert matrix.name in graph_template.extract_template(
        tmp_path / "bad", tiny_source, info, folder
    )
    assert not (tmp_path / "bad").exists()


def test_twin_tensors_are_not_cast(traced, tiny_source, source_copy, tmp_path):
    def copy_a_layer(tensors):
        name = "model.layers.{}.mlp.up_proj.weight"
        tensors[name.format(1)] = tensors[name.format(0)].clone()

    edit_weights(source_copy, copy_a_layer)
    graph_template.extract_template(tmp_path / "template", tiny_source, traced[1], traced[0])
    assert "stores such a pair once" in graph_template.fill_template(
        tmp_path / "template", source_copy, traced[1], tmp_path
    )


@pytest.mark.parametrize("quant", ["int4", "int8"])
def test_compression_gives_the_bytes_of_unpatched_nncf(quant, tmp_path, monkeypatch):
    """Its matrices are large enough for NNCF to compile kernels, and several share a shape."""

    import openvino
    from openvino import opset13 as ops

    from modelkiln.formats.openvino import compress
    from modelkiln.recipe.model import Target

    value = source = ops.parameter([1, 256], np.float32)
    for matrix in np.random.default_rng(0).normal(size=(4, 256, 256)).astype(np.float32):
        value = ops.matmul(value, ops.constant(matrix), False, True)
    openvino.save_model(openvino.Model([value], [source]), tmp_path / "floats.xml", False)
    target = Target(quant=quant, **({"group_size": 64, "ratio": 1} if quant == "int4" else {}))
    compress.compress(tmp_path / "floats.xml", tmp_path / "ours.xml", target, None)
    # As if a later NNCF had moved its private names.
    monkeypatch.setattr(compress, "import_module", lambda name: None)
    compress.compress(tmp_path / "floats.xml", tmp_path / "stock.xml", target, None)
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "stock.bin").read_bytes()
