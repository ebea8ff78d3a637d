"""Turns a benchmark's requests into tokens, in the same way for the source and for a server."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from modelkiln.tasks.benchmarks import Framing, Request, Response, Responses

# The source holds a whole window's logits at once.
_LONGEST_ROLLING_WINDOW = 2048


class Span(NamedTuple):
    """Tokens, of which those from `start` on are to be scored."""

    ids: list[int]
    start: int


class Prompt(NamedTuple):
    ids: list[int]
    max_tokens: int
    until: tuple[str, ...]


class Responder(Protocol):
    """A model that can answer a benchmark's requests: the source, or a server."""

    def encode(self, text: str, add_special: bool) -> list[int]: ...

    def score(self, spans: list[Span]) -> list[tuple[float, bool]]:
        """Returns each span's summed logprob, and whether greedy decoding would give it."""

    def generate(self, prompts: list[Prompt]) -> list[str]:
        """Decodes greedily. A text may run past its stop strings."""


def respond(requests: Sequence[Request], model: Responder, framing: Framing) -> Responses:
    """Scores all spans in one call of the model, and generates all texts in another."""
    start = model.encode(framing.start_token, False)
    generations = [request for request in requests if request.kind == "generate_until"]
    prompts = [_prompt(request, model, start, framing.context) for request in generations]
    spans = {
        request: list(_spans(request, model, start, framing.context))
        for request in requests
        if request.kind != "generate_until"
    }
    flat = [span for each in spans.values() for span in each]
    scores = iter(model.score(flat) if flat else [])
    texts = iter(model.generate(prompts) if prompts else [])

    def response(request: Request) -> Response:
        if request.kind == "generate_until":
            text = next(texts)
            return min((text.partition(stop)[0] for stop in request.until), key=len, default=text)
        parts = [next(scores) for _ in spans[request]]
        logprob = float(sum(logprob for logprob, _ in parts))
        is_greedy = all(greedy for _, greedy in parts)
        return (logprob, is_greedy) if request.kind == "loglikelihood" else logprob

    needed = [len(span.ids) + 1 for span in flat] + [len(p.ids) + p.max_tokens for p in prompts]
    responses = list(map(response, requests))
    return Responses(framing=framing, responses=responses, tokens=max(needed, default=0))


def _prompt(request: Request, model: Responder, start: list[int], context: int) -> Prompt:
    ids = model.encode(request.prompt, True) or start
    return Prompt(ids[request.max_tokens - context :], request.max_tokens, request.until)


def _spans(request: Request, model: Responder, start: list[int], context: int) -> Iterator[Span]:
    """Yields the windows that score each token of the request's text once.

    Each window is filled up with the tokens before it, as far as there are any.
    """
    most = context - 1  # A server needs room for one token more.
    if request.kind == "loglikelihood_rolling":
        ids, first = start + model.encode(request.prompt, False), len(start)
        most = min(most, _LONGEST_ROLLING_WINDOW)
    elif prompt := request.prompt.rstrip():
        # A space that ends the prompt belongs to the continuation's first token.
        first = len(model.encode(prompt, True))
        ids = model.encode(request.prompt + request.continuation, True)
    else:
        ids, first = start + model.encode(request.prompt + request.continuation, False), len(start)
    for begin in range(max(first, 1), len(ids), most - 1):
        end = min(begin + most - 1, len(ids))
        offset = max(0, end - most)
        yield Span(ids[offset:end], begin - offset)
