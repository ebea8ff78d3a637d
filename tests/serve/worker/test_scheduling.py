"""Batching, queueing, prefix reuse and hang-ups."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from modelkiln.source.prompts import CONTINUED_TEXT
from modelkiln_serve.engines import load_engine, load_tokenizer
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.worker.messages import EngineRequest
from modelkiln_serve.worker.scheduler import Scheduler
from tests.serve.harness import Server, read_all, spec_of, user, wait_until

COMPLETIONS = "/v1/completions"


def endless(model, **settings):
    return {"model": model, "prompt": "Once", "ignore_eos": True} | settings


def test_more_clients_than_slots_share_steps_and_do_not_mix(smol, model):
    words = ["apple", "river", "stone", "cloud", "tiger", "piano", "glass", "bread", "horse"]

    def repeat(word):
        reply = smol.client.completions.create(
            model=model,
            prompt=f"My word is {word}. " * 5 + "My",
            max_tokens=15,
            temperature=0,
            extra_body={"ignore_eos": True},
        )
        text = reply.choices[0].text
        return [one for one in words if one in text]

    counters = ("generated_tokens_total", "decode_steps_total")
    before = [smol.metric(name, model) for name in counters]
    with ThreadPoolExecutor(len(words)) as pool:
        assert list(pool.map(repeat, words)) == [[word] for word in words]
    tokens, steps = (smol.metric(n, model) - old for n, old in zip(counters, before, strict=True))
    assert tokens == 15 * len(words)
    assert steps < tokens / 2
    batches = smol.metric("batch_size_count", model)
    assert smol.metric("batch_size_bucket", model, le="4.0") == batches
    assert smol.metric("batch_size_bucket", model, le="1.0") < batches


def test_every_slot_can_fill_its_context_at_once(tiny, model):
    prompts = [[100 + index] * 400 for index in range(9)]
    reply = tiny.http.post(COMPLETIONS, json=endless(model, prompt=prompts)).json()
    assert reply["usage"]["total_tokens"] == 9 * 512


def test_a_prefix_is_reused_across_turns_and_requests(smol):
    def ask(messages, **key):
        reply = smol.client.chat.completions.create(
            model="gguf", messages=messages, temperature=0, max_tokens=12, **key
        )
        return reply.choices[0].message, reply.usage

    system = [{"role": "system", "content": "You know many capitals. " * 10}]
    first = [*system, *user("What is the capital of Spain?")]
    answer, fresh = ask(first)
    assert fresh.prompt_tokens_details.cached_tokens < 10
    _, next_turn = ask([*first, answer, *user("Thanks.")])
    assert next_turn.prompt_tokens_details.cached_tokens >= fresh.total_tokens - 1
    ask(first, prompt_cache_key="mine")
    other_answer, other = ask(
        [*system, *user("What is the capital of Japan?")], prompt_cache_key="mine"
    )
    assert other.prompt_tokens_details.cached_tokens > 50
    assert "Madrid" in answer.content and "Tokyo" in other_answer.content


@pytest.fixture(scope="module")
def narrow(smol_repository, tmp_path_factory):
    """One slot, a queue of one, and a context that takes minutes to fill."""
    specs = [
        spec_of(smol_repository, format, format, context=8192, parallel=1)
        for format in ("gguf", "openvino")
    ]
    with Server(tmp_path_factory.mktemp("narrow"), specs, max_queue=1) as server:
        yield server.wait_ready()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "reply"])
def test_a_hang_up_frees_the_slot(narrow, model, stream, phase):
    tokens = narrow.metric("generated_tokens_total", model)
    hang_ups = narrow.metric("requests_total", model, status="499")
    prompt = [200 + stream] * 8000 if phase == "prefill" else "Once"
    with narrow.send(COMPLETIONS, endless(model, prompt=prompt, stream=stream)):
        narrow.wait_load(model, running=1)
        assert narrow.metric("kv_cache_usage_ratio", model) > 0
    narrow.wait_load(model, running=0)
    generated = narrow.metric("generated_tokens_total", model) - tokens
    assert generated == 0 if phase == "prefill" else 0 < generated < 4000
    assert narrow.metric("requests_total", model, status="499") == hang_ups + 1
    assert narrow.metric("kv_cache_usage_ratio", model) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_hang_up_leaves_it(narrow, model, stream):
    short = endless(model, max_tokens=2, stream=stream)
    with narrow.send(COMPLETIONS, endless(model)):
        narrow.wait_load(model, running=1)
        with narrow.send(COMPLETIONS, short):
            narrow.wait_load(model, running=1, queued=1)
            with pytest.raises(openai.RateLimitError, match="queue") as caught:
                narrow.client.completions.create(model=model, prompt="a", stream=stream)
            assert caught.value.response.headers["Retry-After"] == "1"
        narrow.wait_load(model, running=1, queued=0)
        waiting = narrow.send(COMPLETIONS, short)
        narrow.wait_load(model, running=1, queued=1)
    assert b'"completion_tokens":2' in read_all(waiting)


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_nobody_up(tiny):
    # Some 8 MB of reply, more than the socket's buffers hold.
    request = {"model": "gguf", "messages": user("a"), "ignore_eos": True, "stream": True}
    request |= {"n": 16, "max_tokens": 300, "logprobs": True, "top_logprobs": 20}
    tokens = tiny.metric("generated_tokens_total", "gguf")
    stalled = tiny.send("/v1/chat/completions", request, receive_buffer=1024)
    wait_until(
        lambda: tiny.metric("generated_tokens_total", "gguf") == tokens + 16 * 300,
        "the whole reply is generated",
    )
    assert tiny.http.post(COMPLETIONS, json=endless("gguf", max_tokens=2)).status_code == 200
    data = read_all(stalled)
    last = [line for line in data.splitlines() if line.startswith(b"data: {")][-1]
    assert json.loads(last[6:])["usage"]["completion_tokens"] == 16 * 300
    assert len(data) > 5 * 10**6


def test_prompts_that_continue_one_cached_prompt_at_once_do_not_disturb_each_other(smol_repository):
    def next_tokens(at_once):
        spec = spec_of(smol_repository, "openvino", "m", context=128, parallel=8)
        scheduler, texts = Scheduler(load_engine(spec), spec.serving), {}
        ids = load_tokenizer(spec.format, spec.path).encode(CONTINUED_TEXT, add_special=False)
        for first in range(16, 40, at_once):
            for length in range(first, first + at_once):
                scheduler.submit(
                    length, EngineRequest([ids[:length]], Sampling(temperature=0), max_tokens=1)
                )
            while scheduler.busy:
                scheduler.step()
            texts |= {event.request_id: event.text for event in scheduler.take_update().events}
        return texts

    alone, together = next_tokens(1), next_tokens(8)
    assert sum(alone[length] != together[length] for length in alone) <= 2
