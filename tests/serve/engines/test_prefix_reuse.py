"""No client can find another's prompt in the prefix cache, and each reuses its own."""

import itertools

import pytest

from modelkiln_serve.engines import load_engine
from modelkiln_serve.engines.base import CacheScope, RefusedError, Sampling
from modelkiln_serve.engines.openvino.batching import _prefix_cache
from modelkiln_serve.engines.prefix_reuse import Conversation
from tests.serve.harness import spec_of, user

ANONYMOUS, ALICE, BOB = CacheScope(None), CacheScope("alice"), CacheScope("bob")
OFF = CacheScope(None, enabled=False)
SECRET = list(range(1000, 1400))


def test_without_a_key_only_whole_prompts_and_replies_are_reused():
    first = Conversation.begin(ANONYMOUS, [1, 2, 3, 4], 3, None)
    first.finish([5, 6])
    second = Conversation.begin(ANONYMOUS, [1, 2, 3, 4, 5, 6, 7, 8, 9], 9, first)
    starts = (second.tokens[:length] for length in range(10))
    lengths = [second.reusable([*start, 0], ANONYMOUS) for start in starts]
    assert lengths == [0, 0, 0, 3, 4, 4, 6, 6, 6, 9]


def asking(spec):
    """GenAI tells no count, so the steps before the first token stand for the time."""
    engine, numbers = load_engine(spec, 1), itertools.count()

    def ask(prompt, cache, **settings):
        sampling = Sampling(0, seed=0, logprobs=0, ignore_eos=True, cache=cache, **settings)
        engine.start(sequence := next(numbers), prompt, engine.prepare(sampling), 1)
        is_quick = bool(events := engine.step())
        while not events:
            events = engine.step()
        engine.release(sequence)
        return is_quick, events[0].logprob

    return ask


def test_each_engine_reads_again_what_is_not_the_clients_own(tiny_repository, model, monkeypatch):
    monkeypatch.setattr("modelkiln_serve.engines.llamacpp.engine.STEP_TOKENS", 256)
    ask = asking(spec_of(tiny_repository, model, "m", parallel=8))
    _, plain = ask(SECRET, CacheScope())
    for scope in (ANONYMOUS, ALICE, OFF, OFF):
        assert ask(SECRET, scope) == (False, pytest.approx(plain, abs=0.02))
    guess, next_turn = [*SECRET[:-40], 7], [*SECRET, 8, 9]
    asked = [(next_turn, ANONYMOUS), (guess, ALICE), (guess, ANONYMOUS), (SECRET, BOB)]
    assert [ask(*each)[0] for each in asked] == [True, True, False, False]
    assert not any(
        ask(one, ANONYMOUS, repetition_penalty=1.1)[0] for one in (SECRET[1:], guess[1:])
    )
    assert ask([*next_turn, 10], ANONYMOUS)[0]


@pytest.mark.parametrize("is_shared", [False, True])
def test_openvino_reuses_under_a_default_penalty_only_if_told_to(tiny_repository, is_shared):
    penalty = {"repetition_penalty": 1.1}
    spec = spec_of(tiny_repository, "openvino", "m", sampling=penalty)
    ask = asking(spec.model_copy(update={"shares_cache": is_shared}))
    ask(SECRET, ANONYMOUS, **penalty)
    assert ask([*SECRET[:-40], 7], ANONYMOUS, **penalty)[0] == is_shared


@pytest.mark.parametrize("unsalted", [{"device": "GPU"}, {"task": "vision"}])
def test_genais_cache_is_off_where_clients_cannot_be_kept_apart(tiny_repository, unsalted):
    spec = spec_of(tiny_repository, "openvino", "m").model_copy(update=unsalted)
    assert _prefix_cache(spec) == (False, None)
    assert _prefix_cache(spec.model_copy(update={"shares_cache": True})) == (True, None)


def test_a_penalty_is_refused_where_no_second_copy_fits(tiny_repository):
    ask = asking(spec_of(tiny_repository, "openvino", "m").model_copy(update={"device_bytes": 1}))
    with pytest.raises(RefusedError, match="no room for another"):
        ask(SECRET, ANONYMOUS, repetition_penalty=1.1)


def test_idle_conversations_stay_cached_while_the_pool_has_room(tiny_repository):
    spec = spec_of(tiny_repository, "gguf", "m", context=512, parallel=2)
    engine, numbers = load_engine(spec, 1), itertools.count()

    def cached(first, length):
        sampling = Sampling(temperature=0, seed=0, cache=ANONYMOUS)
        engine.start(sequence := next(numbers), list(range(first, first + length)), sampling, 1)
        while not engine.step():
            pass
        count = engine.cached_tokens(sequence)
        engine.release(sequence)
        return count

    agents = (1000, 2000, 3000)
    assert [cached(first, 200) for first in agents] == [0] * 3
    for side in range(20):
        cached(5000 + 100 * side, 10)
    assert [cached(first, 250) for first in agents] == [200] * 3
    # The pool holds 1,024 tokens, so the longest unused conversation loses its end.
    assert [cached(9000, 300), cached(3000, 260), cached(1000, 260)] == [0, 250, 122]
    assert [cached(20000, 500), cached(21000, 500), cached(2000, 260)] == [0, 0, 0]


def test_conversations_with_one_key_share_their_start_and_keep_their_own_history(tiny_repository):
    engine = load_engine(spec_of(tiny_repository, "gguf", "m", context=512, parallel=4), 1)

    def cached(first, length):
        prompt = [*SECRET[:250], *range(first, first + length)]
        engine.start(0, prompt, Sampling(temperature=0, seed=0, cache=ALICE), 1)
        while not engine.step():
            pass
        count = engine.cached_tokens(0)
        engine.release(0)
        return count

    assert [cached(first, 200) for first in (2000, 3000, 4000)] == [0, 250, 250]
    assert [cached(first, 220) for first in (2000, 3000, 4000)] == [450] * 3


def test_the_keys_of_a_request_reach_the_cache(tiny):
    def cached(secret, question="Hello", route="chat/completions", **keys):
        messages = [{"role": "system", "content": f"The code is {secret}."}, *user(question)]
        body = {"model": "gguf", "max_tokens": 1, "messages": messages}
        if route == "responses":
            body = {"model": "gguf", "max_output_tokens": 16, "input": messages}
        usage = tiny.http.post(f"/v1/{route}", json=body | keys).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
        return details["cached_tokens"]

    assert cached("4821") == cached("4820") == cached("4821", "Guess") == 0
    assert cached("4821") > 10
    assert cached("4821", cache_prompt=False) == cached("4821", prompt_cache_key="one") == 0
    assert cached("4821", "Again", "responses", prompt_cache_key="one") > 10
    assert cached("4821", prompt_cache_key="another") == 0
