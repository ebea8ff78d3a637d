"""Drafts change how many steps a reply takes, and nothing else."""

import random
from dataclasses import replace

import numpy as np
import pytest

from modelkiln_serve.engines import load_engine
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.engines.llamacpp.drafting import MAX_DRAFT, Drafter, Guess
from modelkiln_serve.engines.llamacpp.forward import ForwardPass
from modelkiln_serve.engines.llamacpp.step_costs import StepCosts
from modelkiln_serve.worker.messages import EngineRequest
from modelkiln_serve.worker.scheduler import Scheduler
from tests.serve.harness import Server, spec_of, user

WORDS = ["red", "green", "blue", "cat", "dog", "runs", "fast", "and"]
SCHEMA = {
    "type": "object",
    "properties": {
        "favourite colour": {"enum": WORDS},
        "note": {"maxLength": 20, "type": "string"},
    },
    "required": ["favourite colour", "note"],
    "additionalProperties": False,
}


@pytest.fixture
def free_drafts(monkeypatch):
    """Steps of all sizes cost the same, so every guess is checked, whatever the clock says."""
    monkeypatch.setattr(StepCosts, "seconds", lambda *_: 1.0)


@pytest.fixture
def exact_logits(monkeypatch):
    """llama.cpp still runs, and refuses a wrong position. The logits depend only on the history."""
    run = ForwardPass.run

    def replaced(self, chunks):
        outputs = run(self, chunks)
        for chunk, rows in zip(chunks, outputs, strict=True):
            tokens = chunk.slot.tokens
            for end, logits in enumerate(rows, len(tokens) - len(rows) + 1):
                noise = np.random.default_rng(tokens[:end])
                noise.random(dtype=np.float32, out=logits)
                # Mostly a copy, so that drafts are often right, and often wrong.
                logits[tokens[max(0, end - 7)]] += 16
                logits[noise.choice(tokens[:end])] += noise.uniform(8, 18)
        return outputs

    monkeypatch.setattr(ForwardPass, "run", replaced)


def answer(spec, requests, *, speculate):
    engine = load_engine(spec, 1)
    if speculate:
        engine.speculate()
    scheduler = Scheduler(engine, spec.serving)
    for number, request in enumerate(requests):
        scheduler.submit(number, request)
    while scheduler.busy:
        scheduler.step()
    update = scheduler.take_update()
    replies = {(one.request_id, one.choice): replace(one, cached_tokens=0) for one in update.events}
    return replies, update


def any_request(source):
    def text(count):
        return " ".join(source.choices(WORDS, k=count))

    settings = {
        "temperature": source.choice([0, 0.7, 1.3]),
        "top_k": source.choice([0, 5]),
        "top_p": source.choice([1, 0.9]),
        "repetition_penalty": source.choice([1, 1.1]),
        "frequency_penalty": source.choice([0, 0.2]),
        "logprobs": source.choice([None, 0, 2]),
        "json_schema": source.choice([None, None, SCHEMA]),
    }
    return EngineRequest(
        [text(source.randint(3, 30))],
        Sampling(seed=source.randrange(1000), **settings),
        n=source.choice([1, 1, 2]),
        max_tokens=source.choice([1, 2, 9, 30, None]),
        stop=source.choice([(), (), (text(2),)]),
        prediction=source.choice(["", text(20)]),
    )


@pytest.mark.parametrize("parallel", [1, 4])
def test_replies_are_the_same_with_drafts(tiny_repository, free_drafts, exact_logits, parallel):
    spec = spec_of(tiny_repository, "gguf", "m", context=64, parallel=parallel)
    source = random.Random(parallel)
    requests = [any_request(source) for _ in range(40)]
    plain, without = answer(spec, requests, speculate=False)
    replies, update = answer(spec, requests, speculate=True)
    assert replies == plain
    assert without.drafted == without.accepted == 0
    assert 100 < update.accepted < update.drafted - 100
    assert sum(update.batch_sizes) + update.accepted == sum(without.batch_sizes)


def test_a_real_model_gives_the_same_copy_in_fewer_steps(smol_repository, free_drafts):
    spec = spec_of(smol_repository, "gguf", "m")
    line = "The ferry leaves the harbour at nine, and is back before the market closes.\n"
    request = EngineRequest([line * 3], Sampling(temperature=0, logprobs=0), max_tokens=30)
    (plain, _), (drafted, update) = (answer(spec, [request], speculate=on) for on in (False, True))
    assert drafted[0, 0].text == plain[0, 0].text
    assert len(update.batch_sizes) < 8
    logprobs = [[one.logprob for one in replies[0, 0].logprobs] for replies in (plain, drafted)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=0.15)


def test_prompts_that_come_together_compute_their_common_start_once(tiny_repository):
    spec = spec_of(tiny_repository, "gguf", "m")
    scheduler, start = Scheduler(load_engine(spec, 1), spec.serving), list(range(100, 200))
    scheduler.submit(0, EngineRequest([[*start, 7], [*start, 8]], Sampling(), n=2, max_tokens=1))
    while scheduler.busy:
        scheduler.step()
    assert [one.cached_tokens for one in scheduler.take_update().events] == [0, 100, 100, 100]


def guessed(drafter):
    return [guess.token for guess in drafter.guess(3, None)]


def test_a_copy_is_taken_up_again_after_an_edit():
    drafter = Drafter([*range(10, 30), 99, 16, 50], (), frozenset())
    for token in [10, 11, 12, 13, 14, 77, 16]:
        drafter.add(token)
    assert guessed(drafter) == [17, 18, 19]


def test_a_prediction_is_guessed_but_no_image_or_stop_token():
    assert guessed(Drafter([1], (5, 6, 2, 7), frozenset({2}))) == [5, 6]
    drafter = Drafter([5, 6, -9, 7], (), frozenset())
    drafter.add(5)
    assert guessed(drafter) == [6]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("{", ""),
        ('{\n  "fav', 'ourite colour": "'),
        ('{\n  "favourite colour": "gr', 'een",'),
        ('{\n  "favourite colour": "green",', '\n  "'),
        ('{ "note": "one,', ""),
    ],
)
def test_a_schema_is_guessed_in_the_layout_of_the_reply(tiny_repository, reply, expected):
    engine = load_engine(spec_of(tiny_repository, "gguf", "m"), 1)
    constraint = engine.prepare(Sampling(json_schema=SCHEMA)).grammar.copy()
    for token in engine.tokenizer.encode(reply, add_special=False):
        assert constraint.advance(token) is None
    assert engine.tokenizer.decode(constraint.forced()) == expected


def test_a_draft_is_as_long_as_pays():
    def lengths(seconds, chance, sequences=1):
        costs = StepCosts()
        for rows in [*range(1, 50)] * 3:
            costs.record(rows, seconds(rows))
        guesses = [Guess(7, 0, chance**count) for count in range(1, MAX_DRAFT + 1)]
        return sum(map(len, costs.drafts(dict.fromkeys(range(sequences), guesses)).values()))

    assert lengths(lambda rows: 3 + rows, 0.2) == 0
    assert 1 <= lengths(lambda rows: 3 + rows, 0.6) < lengths(lambda rows: 3 + rows, 0.95)
    assert lengths(lambda rows: 3 + rows, 0.6, sequences=16) == 0
    assert lengths(lambda rows: 2 + -(-rows // 4), 0.6) == 3


def test_a_size_that_looked_slow_is_tried_again_soon_and_then_ever_more_seldom():
    def drafted_steps(later_seconds):
        costs, steps = StepCosts(), []
        costs.record(1, 1)
        costs.record(2, 10)
        for step in range(300):
            rows = 1 + len(costs.drafts({0: [Guess(7, 0, 0.9)]}).get(0, []))
            costs.record(rows, 1 if rows == 1 else later_seconds)
            steps += [step] * (rows - 1)
        return steps

    assert len(drafted_steps(1.2)) > 250
    assert len(drafted_steps(10)) == 4


def test_a_prediction_is_drafted_unless_speculation_is_off(smol_repository, tmp_path):
    def ask(server, content):
        before = server.metric("accepted_tokens_total", "gguf")
        request = {"model": "gguf", "messages": user("What is the capital of France?")}
        request |= {"temperature": 0, "max_tokens": 7}
        prediction = {"type": "content", "content": content}
        reply = server.client.chat.completions.create(**request, prediction=prediction)
        accepted = server.metric("accepted_tokens_total", "gguf") - before
        return reply.choices[0].message.content, accepted

    specs, text = [spec_of(smol_repository, "gguf", "gguf")], "The capital of France is Paris."
    with Server(tmp_path, specs, speculate="off") as server:
        assert ask(server.wait_ready(), text) == (text, 0)
    # A new server has timed no drafts yet, so it tries one on any machine.
    with Server(tmp_path, specs) as server:
        again, accepted = ask(server.wait_ready(), [{"type": "text", "text": text}])
        assert again == text and 0 < accepted <= server.metric("drafted_tokens_total", "gguf")
        assert ask(server, "Something else. " * 100_000)[0] == text
