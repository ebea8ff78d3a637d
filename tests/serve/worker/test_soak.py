"""2,000 mixed requests from 64 clients, with hang-ups, while one engine is killed."""

import asyncio
import json
import random
from collections import Counter

import openai
import pytest

from tests.serve.harness import Server, spec_of, user

pytestmark = pytest.mark.slow

REQUESTS, CLIENTS = 2000, 64
MODELS = ("gguf", "openvino")
KINDS = ["chat"] * 3 + ["stream"] * 3 + ["schema"] * 2 + ["completion", "hang up", "overlong"]


class Soak:
    def __init__(self, server):
        self.server = server
        self.client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        self.outcomes = Counter()

    async def run(self, numbers):
        async def client():
            for number in numbers:
                await self.request(number)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def request(self, number):
        source = random.Random(number)
        model, kind = source.choice(MODELS), source.choice(KINDS)
        while True:
            try:
                await getattr(self, kind.replace(" ", "_"))(model, number)
                self.outcomes[kind] += 1
                return
            except openai.APIError as error:
                assert (model, error.code in ("engine_failed", "model_unavailable")) == (
                    "gguf",
                    True,
                ), error
                self.outcomes[error.code] += 1
                await asyncio.sleep(0.25)

    def ask(self, model, number, **settings):
        """Each request's own prompt and reply lengths show in the usage, if it is its own."""
        settings = {"max_tokens": 1 + number % 7, "extra_body": {"ignore_eos": True}} | settings
        messages = user("a" + " a" * (number % 97))
        return self.client.chat.completions.create(model=model, messages=messages, **settings)

    def check(self, reply, model, number):
        usage = reply.usage
        expected = (model, 31 + number % 97, 1 + number % 7)
        assert (reply.model, usage.prompt_tokens, usage.completion_tokens) == expected
        assert reply.choices[0].finish_reason == "length"

    async def chat(self, model, number):
        reply = await self.ask(model, number, logprobs=True)
        self.check(reply, model, number)
        entries = reply.choices[0].logprobs.content
        assert len(entries) == 1 + number % 7
        # Random weights can pick nothing but special tokens, which a reply leaves out.
        assert reply.choices[0].message.content or all(e.token[0] == "<" for e in entries)

    async def stream(self, model, number):
        chunks = [chunk async for chunk in await self.ask(model, number, stream=True)]
        self.check(chunks[-1], model, number)
        assert len({chunk.id for chunk in chunks}) == 1

    async def schema(self, model, number):
        """The text itself names the request."""
        format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": number}}}
        reply = await self.ask(model, number, response_format=format, max_tokens=9, extra_body={})
        assert json.loads(reply.choices[0].message.content) == number

    async def completion(self, model, number):
        reply = await self.client.completions.create(
            model=model, prompt=f"<{number}>", n=2, max_tokens=3, echo=True
        )
        assert [choice.text.startswith(f"<{number}>") for choice in reply.choices] == [True] * 2

    async def hang_up(self, model, number):
        if number % 2:
            await (await self.ask(model, number, stream=True, max_tokens=400)).close()
        else:
            request = asyncio.ensure_future(self.ask(model, number, max_tokens=400))
            await asyncio.wait([request], timeout=number % 10 / 20)
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)

    async def overlong(self, model, number):
        try:
            await self.client.completions.create(model=model, prompt=[9] * (512 + number))
        except openai.BadRequestError as error:
            assert f"has {512 + number} tokens" in error.message
        else:
            raise AssertionError("an overlong prompt was answered")

    async def kill_when_busy(self):
        while self.outcomes.total() < 200:
            await asyncio.sleep(0.05)
        # A quick engine may never have a queue of its own accord.
        (engine := self.server.engine("gguf")).suspend()
        await asyncio.sleep(2)
        engine.kill()


def test_soak(tiny_repository, tmp_path):
    specs = [spec_of(tiny_repository, format, format, parallel=8) for format in MODELS]

    async def soak(server):
        run = Soak(server)
        async with run.client:
            await asyncio.gather(run.run(iter(range(REQUESTS))), run.kill_when_busy())
        return run.outcomes

    with Server(tmp_path, specs, max_queue=256) as server:
        outcomes = asyncio.run(soak(server.wait_ready()))
        assert sum(outcomes[kind] for kind in set(KINDS)) == REQUESTS
        assert outcomes["engine_failed"] > 0
        for model in MODELS:
            server.wait_load(model, running=0)
        assert [server.metric("engine_restarts_total", model) for model in MODELS] == [1, 0]
        assert "Traceback" not in server.log
