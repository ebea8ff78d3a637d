"""LongRoPE has short factors up to a switch, and long ones for all of a longer sequence."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import modelkiln
from modelkiln_serve.catalog import discover
from modelkiln_serve.engines import load_engine
from modelkiln_serve.engines.base import Sampling
from tests.support.tiny import make_tiny_model
from tests.support.verdicts import NO_BEHAVIOUR, assert_fails, gate_of, outcome

pytestmark = pytest.mark.slow

SWITCH = 512
ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": SWITCH,
    "short_factor": [1.0] * 16,
    "long_factor": [1 + index * index / 8 for index in range(16)],
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    lengths = {"max_position_embeddings": 8192, "original_max_position_embeddings": SWITCH}
    folder = tmp_path_factory.mktemp("longrope") / "phi"
    return make_tiny_model(folder, "phi3", rope_parameters=ROPE, **lengths)


@pytest.mark.parametrize("quant", ["F16", "int8"])
def test_it_is_served_up_to_its_switch_and_a_longer_context_fails(source, quant, tmp_path):
    report = modelkiln.export(source, quant=quant, out=tmp_path, settings=NO_BEHAVIOUR)
    quality, (spec,) = gate_of(report, "quality"), discover(tmp_path)
    assert spec.serving.context == quality.figures["context"] == SWITCH
    assert spec.serving.parallel == quality.figures["parallel"] > 1
    assert quality.warnings == []

    engine, prompt = load_engine(spec, 1), np.random.default_rng(0).integers(300, 5000, 300)
    engine.start(0, prompt.tolist(), Sampling(temperature=0, seed=0, logprobs=0), 1)
    while not (events := engine.step()):
        pass
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = model(torch.tensor(prompt)[None]).logits[0, -1].log_softmax(-1)
    assert events[0].logprob == pytest.approx(expected[events[0].id].item(), abs=0.1)

    longer = {"serve.context": 2 * SWITCH, "gates.skip": ["behaviour", "tasks"]}
    report = outcome(modelkiln.export, source, quant=quant, out=tmp_path, settings=longer)
    assert_fails(gate_of(report, "conversion"), "LongRoPE", f"set serve.context to {SWITCH}")
    report = outcome(modelkiln.smoke, tmp_path, settings=longer)
    assert_fails(gate_of(report, "quality"), "LongRoPE", f"set serve.context to {SWITCH}")
