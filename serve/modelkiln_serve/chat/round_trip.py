"""Checks a derived format: renders a sample turn, parses it as a reply, and compares the two."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from modelkiln_serve.chat.reply import Expectation, ReplyParser
from modelkiln_serve.chat.samples import Samples, tool_of, turn_of

Calls = list[tuple[str, dict[str, Any]]]
# Splits a text into the pieces of a stream. It also gets the parser's markers, whose special
# tokens must stay in the text.
Cut = Callable[[str, str], Iterable[str]]

_PROPERTIES: dict[str, Any] = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "flexible": {"type": "boolean"},
    "postcode": {"type": "string"},
    "stops": {"type": "array", "items": {"type": "string"}},
}
_TRIP = {"city": "São Paulo", "days": 3, "flexible": True, "postcode": "1310", "stops": ["a", "b"]}
_TOOLS = [tool_of("plan_trip", _PROPERTIES), tool_of("get_time", {})]
_THOUGHT, _ANSWER = "It is a city.", "It is Paris."


def whole(text: str, markers: str) -> list[str]:
    return [text]


def parse(expected: Expectation, pieces: Iterable[str]) -> tuple[str, str, Calls]:
    """Parses a whole reply from its pieces, and returns its reasoning, content and calls."""
    parser = ReplyParser(expected)
    parts = [parser.feed(piece, last=False) for piece in pieces] + [parser.feed("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def call_fault(
    samples: Samples,
    expected: Expectation,
    cut: Cut = whole,
    tools: list[dict[str, Any]] = _TOOLS,
    calls: Calls | None = None,
) -> str | None:
    """Describes the first sample call that does not parse back to itself, or returns None.

    Each call is tried alone, and then all together if the template can write several.
    """
    samples, calls = (
        replace(samples, tools=tools),
        calls or [("plan_trip", _TRIP), ("get_time", {})],
    )
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    expected = replace(expected, tools=schemas, inside_reasoning=False)
    for some in [*([call] for call in calls), calls]:
        text = samples.generated_text(turn_of(some))
        if len(some) > 1 and not all(name in text for name, _ in some):
            continue
        _, content, found = parse(expected, cut(text, expected.markers))
        # They are compared as JSON, since in Python 1 == True.
        if json.dumps(found, sort_keys=True) != json.dumps(some, sort_keys=True):
            return f"{text[:200]!a} is read as {found or content[:200]!a}"
    return None


def reasoning_fault(samples: Samples, expected: Expectation, cut: Cut = whole) -> str | None:
    """Describes how a sample's reasoning and answer are misread, or returns None."""
    form, text = expected.text_form, samples.generated_text(turn_of([], _ANSWER, _THOUGHT))
    inside = form.is_opened_by(samples.prompt)
    if _THOUGHT not in text:
        if not (form.think and form.think_end):
            return None
        opening = "" if inside else form.think.text
        text = opening + _THOUGHT + form.think_end.text + form.prefix_after_reasoning + _ANSWER
    expected = replace(expected, inside_reasoning=inside)
    reasoning, content, _ = parse(expected, cut(text, expected.markers))
    if reasoning == _THOUGHT and content.startswith(_ANSWER):
        return None
    return f"{text[:200]!a} is read as the answer {content[:200]!a}"
