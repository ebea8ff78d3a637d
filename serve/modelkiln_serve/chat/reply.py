"""One choice's text, sorted into reasoning, content and tool calls."""

from dataclasses import dataclass
from typing import NamedTuple

from modelkiln_serve.chat.reasoning import ReasoningSplitter
from modelkiln_serve.chat.tool_formats import THINK_END, THINK_START, ToolCallFormat
from modelkiln_serve.chat.tools import Call, ToolCallParser


@dataclass(frozen=True)
class Expectation:
    """What a reply may hold, given its prompt."""

    reasoning: bool = False
    inside_reasoning: bool = False
    tool_form: ToolCallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    inside_call: bool = False
    single_call: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = (THINK_START, THINK_END) if self.reasoning else ()
        return (*thinking, *(self.tool_form.markers if self.tool_form else ()))


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    """However the text is cut into pieces, the results add up to the same."""

    def __init__(self, expected: Expectation) -> None:
        self.call_count = 0
        self._single_call = expected.single_call
        self._reasoning = self._tools = None
        if expected.reasoning:
            self._reasoning = ReasoningSplitter(inside=expected.inside_reasoning)
        if form := expected.tool_form:
            self._tools = ToolCallParser(form, expected.tool_names, inside=expected.inside_call)

    def feed(self, text: str, *, last: bool) -> Parsed:
        reasoning = ""
        calls: list[Call] = []
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, last=last)
        if self._tools:
            text, calls = self._tools.feed(text, last=last)
        if self._single_call:
            calls = calls[: 1 - self.call_count]
        self.call_count += len(calls)
        return Parsed(reasoning, text, calls)
