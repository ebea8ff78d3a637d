"""Follows the part of a reply that comes before its answer: reasoning, markers and tool calls.

Stop strings and JSON schemas apply only to the answer, so the worker must know where it starts.
"""

from dataclasses import replace

from modelkiln_serve.chat.reply import Call, Expectation, ReplyParser


class Opening:
    """Parses a reply token by token, to tell when stop strings and the schema begin to apply."""

    def __init__(self, expected: Expectation, *, awaits_schema: bool) -> None:
        if expected.forced:
            expected = replace(expected, call_form=None)
        self.expected = expected
        self._parser, self._may_call = ReplyParser(expected), expected.call_form is not None
        self._closing = closing.text if (closing := expected.text_form.think_end) else ""
        self._awaits_schema = awaits_schema
        self._tokens: list[tuple[int, str]] = []

    def add(self, token: int, text: str) -> None:
        self._tokens.append((token, text))
        parsed = self._parser.feed(text, last=False)
        self._on_parsed(parsed.content, parsed.calls)

    def end(self) -> None:
        """Flushes the parser, since the model has ended its turn."""
        parsed = self._parser.feed("", last=True)
        self._on_parsed(parsed.content, parsed.calls)

    def reach_token_limit(self) -> None:
        """Flushes the parser at the token limit, unless the schema has yet to apply."""
        if not self.awaits_schema:
            self.end()

    @property
    def accepted_calls(self) -> str:
        """Returns the rest of the reply if the model met the schema unconstrained, or else ""."""
        return ""

    @property
    def answer_start(self) -> int | None:
        return self._parser.answer_start

    @property
    def awaits_schema(self) -> bool:
        """Tells whether a schema has yet to apply. It never does once the model calls a tool."""
        return self._awaits_schema and not self._parser.call_count

    @property
    def schema_is_due(self) -> bool:
        """Tells whether the answer has begun or must come next, so the schema applies now."""
        has_reasoned = self._parser.reasoning_end is not None and not self._may_call
        return self.awaits_schema and (has_reasoned or self.answer_start is not None)

    @property
    def committed_length(self) -> int:
        """Returns how many characters are safe to stream, as no restart can take them back."""
        if self.awaits_schema and not self._is_reasoning:
            return self._parser.reasoning_end or 0
        return self._parser.parsed_length

    @property
    def missing_closing(self) -> str:
        """Returns the marker that closes the reasoning, if the model has not written it yet."""
        return self._closing if self._is_reasoning else ""

    def reasoning(self) -> tuple[list[int], str]:
        """Returns the reasoning's token ids, and its part of a token that crosses its end."""
        ids: list[int] = []
        left = self.committed_length
        if self._is_reasoning:
            return [token for token, _ in self._tokens], ""
        for token, text in self._tokens:
            if len(text) > left or not left:
                return ids, text[:left]
            ids.append(token)
            left -= len(text)
        return ids, ""

    def _on_parsed(self, content: str, calls: list[Call]) -> None:
        """Lets a subclass see the content and calls that the last token has completed."""

    @property
    def _is_reasoning(self) -> bool:
        return self._parser.state == "reasoning" and self._parser.reasoning_end is None
