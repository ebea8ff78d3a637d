"""Implements a strict client of the OpenAI API, which reports what a lenient one would ignore."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from modelkiln.common.progress import Advance
from modelkiln_serve.common.errors import GateError

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

Sample = dict[str, str | None]
Prompt = str | list[int] | list[dict[str, Any]]


class ProbeError(GateError):
    """The server did not answer as the API says."""


class StatusError(ProbeError):
    def __init__(self, status: int, path: str, body: str) -> None:
        super().__init__(f"{path} answered {status}: {' '.join(body.split())[:300]}")
        self.status = status


@dataclass
class ProbeReply:
    """One reply, gathered from a response or from the chunks of a stream."""

    text: str = ""
    """The whole text, with any reasoning."""
    answer: str = ""
    tokens: list[tuple[str, float]] = field(default_factory=list)
    """Each token with its logprob, if the request asked for those."""
    finish_reason: str | None = None
    usage: dict[str, Any] | None = None
    hung_up: bool = False
    """Whether the client stopped reading before the end."""

    def absorb(self, body: dict[str, Any]) -> None:
        """Adds a whole response, or one chunk of a stream, to the reply."""
        self.usage = body.get("usage") or self.usage
        for choice in body["choices"][:1]:
            part = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            self.text += (part.get("reasoning_content") or "") + (part.get("content") or "")
            self.answer += part.get("content") or ""
            scored = choice.get("logprobs") or {}
            self.tokens += [
                (entry["token"], entry["logprob"]) for entry in scored.get("content") or []
            ]
            self.tokens += zip(
                scored.get("tokens", []), scored.get("token_logprobs", []), strict=True
            )
            self.finish_reason = choice.get("finish_reason") or self.finish_reason

    def as_sample(self, prompt: str) -> Sample:
        return {"prompt": prompt, "reply": self.text, "finish_reason": self.finish_reason}

    def count(self, key: str) -> int:
        value = (self.usage or {}).get(key)
        return value if isinstance(value, int) else 0


def _parsed(data: str | bytes) -> dict[str, Any]:
    """Parses a response or a chunk, and raises if it reports an error."""
    body: dict[str, Any] = json.loads(data)
    if body.get("error"):
        raise ProbeError(f"the server reported an error: {str(body['error'])[:300]}")
    return body


@dataclass
class Server:
    """A client of one running server."""

    url: str
    """The base URL, without /v1 or /v3."""
    timeout: float
    prefixes: list[str] = field(default_factory=lambda: ["/v1", "/v3"])
    """Where the OpenAI routes may be; the first is in use."""
    api_key: str | None = None
    exit_details: Callable[[], str] = lambda: ""
    """Tells how a server that we started ended, and gives the end of its log."""

    def __post_init__(self) -> None:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        # A proxy from the environment cannot reach this machine's loopback.
        local = httpx.URL(self.url).host in ("127.0.0.1", "localhost", "::1")
        # llama-server closes a connection after some replies, which would look like a crash.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=self.timeout,
            trust_env=not local,
            limits=limits,
        )

    def get(self, path: str, timeout: float = 10) -> httpx.Response | None:
        """Gets a route that the server may not have, and returns None unless it answers 200."""
        try:
            response = self.http.get(path, timeout=timeout)
        except httpx.HTTPError:
            return None
        return response if response.status_code == 200 else None

    def get_json(self, path: str) -> dict[str, Any]:
        try:
            body = response.json() if (response := self.get(path)) else {}
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}

    def listed_names(self) -> list[str]:
        """Returns the names in the model list and in OpenVINO Model Server's status route."""
        models = (m for p in self.prefixes for m in self.get_json(f"{p}/models").get("data") or [])
        names = [
            n for m in models if isinstance(m, dict) for n in (m.get("id"), *m.get("aliases", []))
        ]
        return list(dict.fromkeys(map(str, [*names, *self.get_json("/v1/config")])))

    def ask(self, model: str, prompt: Prompt, **settings: Any) -> ProbeReply:
        reply = ProbeReply()
        with self._post(model, prompt, settings) as response:
            reply.absorb(_parsed(response.read()))
        return reply

    def stream(
        self, model: str, prompt: Prompt, most_characters: int | None = None, **settings: Any
    ) -> ProbeReply:
        """Streams a reply, and hangs up once it has `most_characters`.

        Its text is then cut to that length, since where a chunk ends depends on timing.
        """
        reply = ProbeReply()
        with self._post(model, prompt, settings | _STREAMED) as response:
            for chunk in self._chunks(response, [reply]):
                reply.absorb(chunk)
                if most_characters and len(reply.text) >= most_characters:
                    return ProbeReply(reply.text[:most_characters], hung_up=True)
        return reply

    def complete_together(
        self, model: str, prompts: list[list[int]], advance: Advance, **settings: Any
    ) -> list[ProbeReply]:
        """Continues these prompts in one request, so that timing cannot change their batches."""
        replies = [ProbeReply() for _ in prompts]
        body = {"model": model, "prompt": prompts, "temperature": 0} | settings | _STREAMED
        with self.post("/completions", body) as response:
            for chunk in self._chunks(response, replies):
                for choice in chunk["choices"]:
                    replies[choice["index"]].absorb({"choices": [choice]})
                advance(sum(bool(reply.finish_reason) for reply in replies), len(replies))
        return replies

    def _chunks(
        self, response: httpx.Response, replies: list[ProbeReply]
    ) -> Iterator[dict[str, Any]]:
        """Yields a stream's chunks. It times out if the caller's `replies` stop growing."""
        deadline, length = time.monotonic() + self.timeout, 0
        for line in response.iter_lines():
            data = line.removeprefix("data:").strip() if line.startswith("data:") else None
            if data == "[DONE]":
                return
            if data:
                yield _parsed(data)
            if (grown := sum(len(reply.text) for reply in replies)) > length:
                deadline, length = time.monotonic() + self.timeout, grown
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("")
        raise ProbeError("a stream ended without data: [DONE]")

    def _post(
        self, model: str, prompt: Prompt, settings: dict[str, Any]
    ) -> AbstractContextManager[httpx.Response]:
        is_chat = isinstance(prompt[0], dict)
        body = {"model": model, "messages" if is_chat else "prompt": prompt, "temperature": 0}
        return self.post("/chat/completions" if is_chat else "/completions", body | settings)

    @contextmanager
    def post(self, route: str, body: Mapping[str, Any]) -> Iterator[httpx.Response]:
        """Posts a request and yields its response.

        A timeout, a dropped connection or a parsing error inside the block becomes a ProbeError.
        """
        path = self.prefixes[0] + route
        try:
            with self.http.stream("POST", path, json=body) as response:
                if response.status_code != 200:
                    text = response.read().decode(errors="replace")
                    raise StatusError(response.status_code, path, text)
                yield response
        except httpx.TimeoutException as error:
            raise ProbeError(f"{path} hung: no answer in {self.timeout:g} s") from error
        except httpx.HTTPError as error:
            raise ProbeError(f"{path} dropped the connection ({type(error).__name__})") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ProbeError(f"{path} gave a reply that is not OpenAI's: {error!r}") from error
