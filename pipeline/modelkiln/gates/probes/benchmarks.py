"""Puts the requests of benchmarks to a server, with the server's own tokenizer."""

import json
from dataclasses import replace
from functools import lru_cache

from modelkiln.common.progress import Advance
from modelkiln.gates.probes.client import Server
from modelkiln.tasks.benchmarks import Framing, Request, Responses
from modelkiln.tasks.responding import Prompt, Span, respond

# The API takes no more stop strings, and none longer. The others are applied to the reply.
_MOST_STOPS, _LONGEST_STOP = 16, 256


class _ServerResponder:
    """The `Responder` that scores and generates through a server's HTTP API."""

    def __init__(self, server: Server, root: Server, name: str, advance: Advance, total: int):
        self._server, self._root, self._name = server, root, name
        self._advance, self._done, self._total = advance, 0, total
        # The choices of one question follow each other, and have the same prompt.
        self._tokenize = lru_cache(4)(self._ask_tokenizer)

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self._tokenize(text, add_special)

    def score(self, spans: list[Span]) -> list[tuple[float, bool]]:
        return list(map(self._score, spans))

    def generate(self, prompts: list[Prompt]) -> list[str]:
        return list(map(self._generate, prompts))

    def _ask_tokenizer(self, text: str, add_special: bool) -> list[int]:
        body = {"model": self._name, "prompt": text, "add_special_tokens": add_special}
        with self._root.post("/tokenize", body) as response:
            return list(json.loads(response.read())["tokens"])

    def _score(self, span: Span) -> tuple[float, bool]:
        body = {"model": self._name, "prompt": span.ids, "echo": True, "logprobs": 1}
        with self._server.post("/completions", body | {"max_tokens": 0}) as response:
            scored = json.loads(response.read())["choices"][0]["logprobs"]
            logprobs = scored["token_logprobs"][span.start :]
            best = [max(top.values()) for top in scored["top_logprobs"][span.start :]]
        self._count()
        return sum(logprobs), logprobs == best

    def _generate(self, prompt: Prompt) -> str:
        reply = self._server.ask(
            self._name,
            prompt.ids,
            max_tokens=prompt.max_tokens,
            stop=[stop for stop in prompt.until if len(stop) <= _LONGEST_STOP][:_MOST_STOPS],
            repetition_penalty=1,
            prompt_cache_key="benchmarks",
        )
        self._count()
        return reply.text

    def _count(self) -> None:
        self._done += 1
        # A long text is several windows, and so counts more than once.
        self._advance(min(self._done, self._total), self._total)


def ask_requests(
    server: Server, name: str, requests: list[Request], framing: Framing, advance: Advance
) -> Responses:
    """Sends the requests one at a time, so that their rounding is the same in every run."""
    root = replace(server, prefixes=[""])
    with root.http:
        return respond(
            requests, _ServerResponder(server, root, name, advance, len(requests)), framing
        )
