"""A hybrid model's later turns do not read the conversation again."""

import pytest

import modelkiln
from modelkiln_serve.engines import load_engine
from modelkiln_serve.engines.base import Sampling
from tests.serve.harness import spec_of
from tests.support.families import make_family

SCORED = Sampling(temperature=0, seed=0, logprobs=0, ignore_eos=True)
FIRST = list(range(100, 1200))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    source = make_family(folder / "lfm2", "lfm2", max_position_embeddings=2048)
    settings = {
        "targets": [{"quant": "F16"}, {"quant": "int8"}],
        "gates.skip": ["tensors", "tokenizer", "quality", "behaviour", "tasks"],
    }
    modelkiln.export(source, out=folder / "models", settings=settings)
    return folder / "models"


def turn(engine, sequence, prompt):
    """Three tokens, the steps before the first, and the tokens that were reused."""
    engine.start(sequence, prompt, SCORED, 3)
    tokens, steps = [], 0
    while len(tokens) < 3:
        steps += not tokens
        tokens += engine.step()[:1]
        assert engine.drafted == 0
    cached = engine.cached_tokens(sequence)
    engine.release(sequence)
    return tokens, steps, cached


@pytest.mark.slow
def test_later_turns_reuse_the_state(hybrid, model):
    spec = spec_of(hybrid, model, "m", context=2048, parallel=2)
    engine = load_engine(spec, 1)
    engine.speculate()
    reply, first_steps, _ = turn(engine, 0, FIRST)
    turn(engine, 1, [*FIRST[:50], 7])
    second = [*FIRST, *(token.id for token in reply), *range(30, 60)]
    # As from a template that drops the reasoning, and the tag that opened it.
    third = [*second[:-2], *range(60, 90)]
    reused = []
    for sequence, prompt in enumerate([second, third], 2):
        tokens, steps, cached = turn(engine, sequence, prompt)
        fresh, _, _ = turn(load_engine(spec, 1), 0, prompt)
        assert [one.logprob for one in tokens] == pytest.approx([o.logprob for o in fresh], abs=0.1)
        # GenAI restores a wrong recurrent state, so its prefix cache is off for hybrids.
        assert steps <= 2 < first_steps or model == "openvino"
        reused.append(cached)
    assert reused == ([len(FIRST) + 2, len(second) - 8] if model == "gguf" else [None, None])
