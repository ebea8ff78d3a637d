"""The engines and the sampler, step by step, in this process."""

from collections import Counter

import numpy as np
import pytest

import modelkiln
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.engines import load_engine, require_device
from modelkiln_serve.engines.base import RefusedError, Sampling
from modelkiln_serve.engines.llamacpp.sampler import Sampler, top_indices
from modelkiln_serve.engines.llamacpp.step_costs import StepCosts
from modelkiln_serve.engines.openvino.sequential import SequentialEngine
from modelkiln_serve.worker.messages import EngineRequest
from modelkiln_serve.worker.scheduler import Scheduler
from tests.serve.harness import spec_of
from tests.support.tiny import make_tiny_model
from tests.support.verdicts import NO_BEHAVIOUR

SCORED = Sampling(temperature=0, seed=0, logprobs=0, ignore_eos=True)


def first_token(engine, sequence, prompt):
    """The token, and the steps that it took."""
    engine.start(sequence, prompt, SCORED, 1)
    for steps in range(1, 20):
        if events := [event for event in engine.step() if event.sequence == sequence]:
            engine.release(sequence)
            return events[0], steps
    raise AssertionError("no token came")


def test_a_long_prompt_is_read_in_chunks_between_other_replies_and_only_once(
    smol_repository, model
):
    engine = load_engine(spec_of(smol_repository, model, "m", context=1024, parallel=2), 1)
    # Only its start tells the next word, and no other is close enough for rounding to matter.
    line = "The ferry leaves the harbour at nine.\n"
    text = line * 3 + "It was a long day.\n" * 80 + line[:20]
    prompt = engine.tokenizer.encode(text, add_special=False)
    engine.start(0, [50], SCORED, 500)
    engine.step()
    engine.start(1, prompt, SCORED, 1)
    assert [event.sequence for event in engine.step()] == [0]
    while not (events := [event for event in engine.step() if event.sequence == 1]):
        pass
    engine.release(1)
    again, steps = first_token(engine, 2, prompt)
    assert (again.id, steps) == (events[0].id, 1)
    assert again.logprob == pytest.approx(events[0].logprob, abs=0.2)


def test_what_a_cancelled_prompt_left_in_the_cache_is_sound(smol_repository, model):
    engine = load_engine(spec_of(smol_repository, model, "m", context=640, parallel=1), 1)
    # Only the start of the prompt, which the cancelled request computed, holds the answer.
    text = "The code is: purple tiger lamp." + " It rains." * 180 + " The code is: purple tiger"
    prompt = engine.tokenizer.encode(text, add_special=False)
    engine.start(0, prompt, SCORED, 9)
    assert engine.step() == []
    engine.release(0)
    assert engine.has_room()
    assert engine.tokenizer.piece(first_token(engine, 1, prompt)[0].id) == b" lamp"


@pytest.mark.slow
def test_a_sliding_window_is_reused_only_where_it_still_holds_the_prefix(tmp_path, monkeypatch):
    # llama.cpp takes every sixth layer of Gemma 3 for a full one, whatever the config says.
    layers = {"num_hidden_layers": 6, "sliding_window": 16}
    sizes = {"head_dim": 32, "query_pre_attn_scalar": 32, "max_position_embeddings": 2048}
    source = make_tiny_model(tmp_path / "windowed", "gemma3_text", **layers, **sizes)
    modelkiln.export(source, quant="F16", out=tmp_path / "models", settings=NO_BEHAVIOUR)
    spec = spec_of(tmp_path / "models", "gguf", "m", context=2048, parallel=1)
    engine, tokens, reused = load_engine(spec, 1), list(range(100, 2100)), []
    # A next turn, then a prefix that has long left the window.
    for sequence, length in enumerate([1900, 2000, 300]):
        engine.start(sequence, tokens[:length], SCORED, 1)
        while not (events := engine.step()):
            pass
        reused.append(engine.cached_tokens(sequence))
        engine.release(sequence)
        fresh, _ = first_token(load_engine(spec, 1), 0, tokens[:length])
        assert events[0].logprob == pytest.approx(fresh.logprob, abs=0.1)
    assert reused == [0, 1900, 0]

    # Drafts that are refused must not push out of the window what the next token still sees.
    def reply():
        engine = load_engine(spec, 1)
        engine.speculate()
        engine.start(0, tokens[:700], SCORED, 200)
        events, drafted = [], 0
        while len(events) < 200:
            events, drafted = events + engine.step(), drafted + engine.drafted
        return events, drafted

    monkeypatch.setattr(StepCosts, "drafts", lambda *_: {})
    plain, _ = reply()
    monkeypatch.setattr(StepCosts, "drafts", lambda _, guesses: dict.fromkeys(guesses, tokens[:31]))
    events, drafted = reply()
    assert drafted > 5000
    assert [one.logprob for one in events] == pytest.approx([one.logprob for one in plain], abs=0.1)


def test_the_npus_engine_queues_streams_and_cancels_on_the_cpu(smol_repository):
    spec = spec_of(smol_repository, "openvino", "m")
    engine = SequentialEngine(spec)
    scheduler, greedy = Scheduler(engine, spec.serving), Sampling(temperature=0)
    answered = "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>\n"
    scheduler.submit(0, EngineRequest(["Once upon"], Sampling(ignore_eos=True)))
    scheduler.submit(1, EngineRequest(["1, 2, 3, 4,", "A, B, C, D,"], greedy, max_tokens=2))
    scheduler.submit(
        2,
        EngineRequest(
            [answered * 4 + answered.removesuffix("Yes.<|im_end|>\n")], greedy, max_tokens=9
        ),
    )
    scheduler.step()
    assert scheduler.take_update().queued == 3
    scheduler.cancel(0)
    while scheduler.busy:
        scheduler.step()
    numbers, letters, answer = scheduler.take_update().events
    assert (numbers.text, letters.text, letters.finish_reason) == (" 5", " E,", "length")
    assert (answer.text, answer.finish_reason) == ("Yes.", "stop")
    with pytest.raises(RefusedError, match="NPU"):
        engine.check(SCORED)


@pytest.mark.parametrize(
    "device", ["GPU.9", "TPU", "cpu", "", "HETERO:GPU.9,CPU", "AUTO:GPU.9,CPU"]
)
def test_a_missing_device_never_becomes_the_cpu(model, device):
    with pytest.raises(MachineError, match="it has CPU"):
        require_device(model, device)
    assert require_device(model, "CPU")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 600},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
    ],
)
def test_the_sampler_draws_from_the_right_distribution(settings):
    logits = np.random.default_rng(1).normal(0, 3, 1000).astype(np.float32)
    sampling, draws = Sampling(seed=0, **settings), 4000
    order = np.argsort(-logits)[: sampling.top_k or None]
    shares = np.exp(logits[order] / sampling.temperature, dtype=np.float64)
    shares /= shares.sum()
    shares *= (np.cumsum(shares) - shares < sampling.top_p) & (shares >= sampling.min_p * shares[0])
    expected = dict(zip(order.tolist(), shares / shares.sum(), strict=True))
    sampler = Sampler(sampling, [0])
    counts = Counter(sampler.pick(logits.copy()) for _ in range(draws))
    assert all(expected.get(token) for token in counts)
    assert max(abs(counts[token] / draws - share) for token, share in expected.items()) < 0.025


@pytest.mark.parametrize("count", [1, 4, 5, 1000])
def test_top_indices_match_a_full_sort(count):
    values = np.random.default_rng(count).normal(size=1000).astype(np.float32)
    assert top_indices(values, count).tolist() == np.argsort(-values)[:count].tolist()


@pytest.mark.slow
def test_penalties_count_the_prompt_only_for_repetition():
    def picks(**settings):
        sampler = Sampler(Sampling(temperature=0, **settings), [0])
        return [sampler.pick(np.array([4, 3.2, 2.5], np.float32)) for _ in range(4)]

    assert picks(repetition_penalty=2) == [1, 2, 0, 0]
    assert picks(presence_penalty=1) == [0, 1, 0, 0]
    assert picks(frequency_penalty=1) == [0, 1, 0, 2]
