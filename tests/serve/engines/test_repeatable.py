"""A repeatable server gives a request the same bits, whatever came before it or comes with it."""

import json

import httpx

from modelkiln.gates.probes.client import Server as ProbeClient
from modelkiln_serve.engines.base import Sampling
from modelkiln_serve.worker.loop import start
from modelkiln_serve.worker.messages import EngineRequest
from tests.serve.harness import spec_of

GREEDY = Sampling(temperature=0, logprobs=0, ignore_eos=True)


def test_other_requests_change_no_bit_of_a_reply(tiny_repository, model):
    spec = spec_of(tiny_repository, model, "m").model_copy(update={"repeatable": True})
    scheduler, _ = start(spec, 1, speculate=True)
    prompt = [*range(100, 140)] * 3

    def logprobs(*others):
        for index, tokens in enumerate([*others, prompt]):
            scheduler.submit(index, EngineRequest([tokens], GREEDY, max_tokens=24))
        while scheduler.busy:
            scheduler.step()
        update = scheduler.take_update()
        assert (set(update.batch_sizes), update.drafted) == ({1}, 0)
        own = (event for event in update.events if event.request_id == len(others))
        return [entry.logprob for event in own for entry in event.logprobs]

    alone = logprobs()
    assert len(alone) == 24
    assert logprobs(prompt[:70], list(range(500, 777))) == logprobs(prompt) == alone


def test_where_a_probe_hangs_up_does_not_depend_on_the_chunks():
    text = "".join(map(str, range(100)))

    def heard(size):
        parts = (text[start : start + size] for start in range(0, len(text), size))
        events = (json.dumps({"choices": [{"text": part}]}) for part in parts)
        body = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
        client = ProbeClient("http://127.0.0.1", 1)
        transport = httpx.MockTransport(lambda _: httpx.Response(200, text=body))
        client.http = httpx.Client(base_url=client.url, transport=transport)
        reply = client.stream("m", "a", 48)
        return reply.text, reply.hung_up

    assert heard(1) == heard(7) == heard(150) == (text[:48], True)
