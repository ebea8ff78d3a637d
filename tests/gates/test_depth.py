"""Faults that show only beyond the first 256 tokens."""

import numpy as np
import pytest

import modelkiln
from modelkiln.quantize import kl
from modelkiln.source.stages import scores_for
from modelkiln.stages.run import start_run
from modelkiln_serve.model.settings import ServeOptions
from tests.support.gguf_files import gguf_parts
from tests.support.tiny import make_tiny_model
from tests.support.verdicts import assert_fails, gate_of, normalised, outcome, verdict

pytestmark = pytest.mark.slow

QUICK = {"gates.skip": ["behaviour", "tasks"]}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed") / "windowed"
    return make_tiny_model(folder, "mistral", sliding_window=288, head_dim=32)


def test_a_healthy_model_is_compared_to_the_end_of_its_context(tiny_repository):
    for index in (0, 1):
        result = gate_of(modelkiln.list_artifacts(tiny_repository), "quality", index)
        assert (result.figures["depth"], result.warnings) == (512, [])
        assert "compared to token 512 of 512" in result.message


def test_the_context_is_held_to_a_window_that_the_runtime_ignores(windowed, tmp_path):
    modelkiln.export(windowed, quant="F32", out=tmp_path, defer_smoke=True, settings=QUICK)
    report = modelkiln.smoke(tmp_path)
    assert gate_of(report, "fit").figures["context"] == 288
    assert "ignores this model's sliding window" in gate_of(report, "quality").message
    longer = outcome(modelkiln.smoke, tmp_path, settings={"serve.context": 512})
    assert_fails(gate_of(longer, "quality"), "sliding window of 288")
    # As another tool's file, it has no manifest to hold it.
    bare = gguf_parts(next(tmp_path.rglob("*.gguf"))).write(tmp_path / "bare.gguf")
    assert_fails(verdict(bare, "quality", windowed), "KL grows", "sliding window of 288")


def test_a_window_that_the_runtime_applies_keeps_its_context(windowed, tmp_path):
    result = gate_of(
        modelkiln.export(windowed, quant="int8", out=tmp_path, settings=QUICK), "quality"
    )
    assert (result.figures["depth"], result.warnings) == (512, [])


def test_a_rope_scaling_that_differs_only_beyond_the_start_fails(tiny_gguf, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "factor": 1.0, "attention_factor": 1.0}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    scaled = make_tiny_model(
        tmp_path / "scaled", rope_parameters=rope | {"original_max_position_embeddings": 256}
    )
    assert_fails(verdict(tiny_gguf, "quality", scaled), "KL grows", "LongRoPE")


def test_paged_attention_that_departs_from_the_graph_shows_where_it_does(
    tiny_repository, tiny_source, monkeypatch
):
    with normalised(tiny_source) as source, start_run(modelkiln.Progress()) as run:
        scores = scores_for(source, None, 512, run)
    spec = kl.scoring_spec("openvino", tiny_repository / "tiny" / "int8", "CPU", ServeOptions())
    healthy, served = kl.measure_kl(spec, scores), kl.served_logprobs
    assert 0 <= healthy["batching_gap"] < kl.PATHS_AGREE / 2
    monkeypatch.setattr(
        kl, "served_logprobs", lambda *given: list(served(*given) - (np.arange(511) >= 384))
    )
    for (row, sound), (_, off) in zip(
        healthy["deep"], kl.measure_kl(spec, scores)["deep"], strict=True
    ):
        assert off == sound if row < 340 else off > 0.25 or not 420 < row < 511
