"""Parses a reply's text into reasoning, content and tool calls, as it streams."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import regex

from modelkiln_serve.chat.arguments.base import Json, UnfinishedError
from modelkiln_serve.chat.forms import CallForm, Marker, TextForm
from modelkiln_serve.chat.patterns import compiled

State = Literal["boundary", "reasoning", "content"]
"""Where the parser is. At a boundary, as at the start of a reply, any part may begin."""


@dataclass(frozen=True)
class Expectation:
    """The parser's settings for one prompt: the model's markers and the tools it may call."""

    text_form: TextForm = field(default_factory=TextForm)
    inside_reasoning: bool = False
    call_form: CallForm | None = None
    tools: dict[str, Json] = field(default_factory=dict)
    """The schema of each tool's parameters, by the tool's name."""
    named: str | None = None
    """The name of the forced tool if there is only one, since the reply may then omit it."""
    single_call: bool = False
    forced: bool = False
    """Whether the answer must be a tool call, written under a schema."""

    @cached_property
    def markers(self) -> str:
        """Joins the texts of all markers. A special token that is in the result is not dropped."""
        calls = self.call_form
        texts = [one.text for one in (*self.text_form.markers, *(calls.markers if calls else ()))]
        return " ".join([*texts, calls.arguments.markup] if calls else texts)


class Call(NamedTuple):
    """A complete tool call, with its arguments as JSON."""

    name: str
    arguments: str


class Parsed(NamedTuple):
    """The reasoning, content and calls that one piece of text has made certain."""

    reasoning: str
    content: str
    calls: list[Call]


class _Transition(NamedTuple):
    """A matched marker or whole call: where it ends, and the parser's next state."""

    end: int
    state: State
    call: Call | None = None


# A marker and the state that it leads to. None means that a call's arguments follow it.
_Rule = tuple[Marker, State | None]


class ReplyParser:
    """An incremental parser that splits a reply into reasoning, content and tool calls.

    It is a state machine. In `reasoning` and `content` it emits text up to the next marker, and
    holds back whatever may be the start of one. In `between` it matches a marker or a call, or else
    enters `content`.

    A call is emitted only once it is complete and names a known tool. What only looks like a call
    stays text. The results are the same however the text is cut into pieces.
    """

    def __init__(self, expected: Expectation) -> None:
        self.call_count = 0
        self.reasoning_end: int | None = None
        """The offset in the text at which the reasoning's closing marker ends."""
        self.answer_start: int | None = None
        self.state: State = "reasoning" if expected.inside_reasoning else "boundary"
        self._expected, self._buffer, self._fed_length = expected, "", 0
        self._strips_whitespace, self._after_call = expected.inside_reasoning, False
        text, calls = expected.text_form, expected.call_form
        heads: list[_Rule] = [(head, None) for head in calls.heads] if calls else []
        skipped = _rules("boundary", text.think_end, *text.answer, text.answer_end)
        searchable_heads = [rule for rule in heads if rule[0].first_character]
        self._rules: dict[State, list[_Rule]] = {
            "boundary": [*heads, *_rules("reasoning", text.think), *skipped],
            "reasoning": _rules("boundary", text.think_end),
            "content": [*searchable_heads, *_rules("boundary", text.answer_end)],
        }
        self._rules_after_call = (
            [*_rules(None, *calls.between), *_rules("boundary", calls.end)] if calls else []
        )

    @property
    def parsed_length(self) -> int:
        """Returns how many characters have been parsed. The rest are still held back."""
        return self._fed_length - len(self._buffer)

    def feed(self, text: str, *, last: bool) -> Parsed:
        """Takes the next piece of text, and returns what has become certain. `last` flushes."""
        self._buffer += text
        self._fed_length += len(text)
        texts: dict[State, str] = {"reasoning": "", "content": ""}
        calls: list[Call] = []
        while self._buffer:
            state, found = self.state, None
            if state != "boundary":
                certain, found = self._read_text(last)
                texts[state] += certain
            else:
                with suppress(UnfinishedError):
                    found = self._read_boundary(last)
            if not found:
                break
            if found.call and not (self._expected.single_call and self.call_count):
                calls.append(found.call)
                self.call_count += 1
            self._buffer, self.state = self._buffer[found.end :], found.state
            self._strips_whitespace |= found.end > 0
            self._after_call = found.call is not None
            if state == "reasoning" and self.reasoning_end is None:
                self.reasoning_end = self.parsed_length
            if found.state == "content" and self.answer_start is None:
                answer = self._buffer.lstrip() if self._strips_whitespace else self._buffer
                self.answer_start = self._fed_length - len(answer)
        return Parsed(texts["reasoning"], texts["content"], calls)

    def _read_boundary(self, last: bool) -> _Transition:
        """Matches a marker or a call at the buffer's start. Anything else begins the content."""
        start = len(self._buffer) - len(self._buffer.lstrip())
        if start == len(self._buffer) and not last:
            raise UnfinishedError
        rules = self._rules["boundary"] + (self._rules_after_call if self._after_call else [])
        return self._match(rules, start, last) or _Transition(0, "content")

    def _read_text(self, last: bool) -> tuple[str, _Transition | None]:
        """Returns the text that is safe to emit, and the marker or call that ends it, if any."""
        if self._strips_whitespace:
            self._buffer = self._buffer.lstrip()
            self._strips_whitespace = not self._buffer
        buffer, rules, found = self._buffer, self._rules[self.state], None
        end = len(buffer)
        if rules:
            firsts = "|".join(regex.escape(marker.first_character) for marker, _ in rules)
            for place in compiled(firsts).finditer(buffer):
                with suppress(UnfinishedError):
                    if not (found := self._match(rules, place.start(), last)):
                        continue
                end = place.start()
                break
            # Whitespace before a marker belongs to it.
            if found or not last or self.state == "reasoning":
                end = len(buffer[:end].rstrip())
        if not found:
            self._buffer = buffer[end:]
        return buffer[:end], found

    def _match(self, rules: list[_Rule], start: int, last: bool) -> _Transition | None:
        """Matches the longest marker at `start`, and parses the call if the marker opens one.

        Raises UnfinishedError if more text could change the outcome.
        """
        buffer, matches = self._buffer, []
        for marker, state in rules:
            found = compiled(marker.pattern).match(buffer, start, partial=not last)
            # A tool's name at the very end of the buffer may still grow.
            if found and not last and (found.partial or (not state and found.end() == len(buffer))):
                raise UnfinishedError
            if not found and marker.truncated_pattern:
                found = compiled(marker.truncated_pattern).match(buffer, start)
            if found:
                matches.append((found, state))
        for found, state in sorted(matches, key=lambda match: -match[0].end()):
            try:
                return _Transition(found.end(), state) if state else self._read_call(found)
            except UnfinishedError:
                if not last:
                    raise
            except (ValueError, TypeError, RecursionError):
                pass
        return None

    def _read_call(self, head: regex.Match[str]) -> _Transition:
        """Parses the arguments after a call's head. Raises ValueError for an unknown tool."""
        form, tools = self._expected.call_form, self._expected.tools
        name = head.groupdict().get("name") or self._expected.named
        if not form or (name and name not in tools):
            raise ValueError("no such tool")
        read = form.arguments.read(self._buffer, head.end(), tools.get(name or "", {}))
        if (name := read.name or name or "") not in tools:
            raise ValueError("no such tool")
        arguments = json.dumps(read.arguments, ensure_ascii=False, allow_nan=False)
        arguments.encode()  # Half a surrogate pair could not be sent back.
        return _Transition(read.end, "boundary", Call(name, arguments))


def _rules(state: State | None, *markers: Marker | None) -> list[_Rule]:
    return [(marker, state) for marker in markers if marker]
