"""Describes a model's reply format as plain values.

`dialect.py` derives them from the template, and `reply.py` parses replies with them.
"""

from dataclasses import dataclass
from typing import Self

from modelkiln_serve.chat.arguments.base import Arguments
from modelkiln_serve.chat.patterns import CALL_ID, NAME, any_start_of, compiled, pattern_of


@dataclass(frozen=True)
class Marker:
    """A delimiter in a reply, such as `<think>` or the text that opens a tool call."""

    text: str
    """The delimiter as the template writes it."""
    pattern: str
    truncated_pattern: str | None = None
    """A pattern for the marker's start, which is accepted once `pattern` can no longer match."""

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(text, pattern_of(text))

    @classmethod
    def closing(cls, text: str) -> Self:
        """Makes a marker that may be cut short, since a reply ends before its stop token."""
        return cls(text, pattern_of(text), any_start_of(text))

    @property
    def first_character(self) -> str:
        """Returns the character by which to search for the marker inside text.

        It is empty if the marker is blank or starts with a placeholder. Such a marker counts only
        at the start of a part of the reply.
        """
        return self.text.lstrip()[:1].strip(NAME + CALL_ID)


@dataclass(frozen=True)
class TextForm:
    """The markers around reasoning and, in a few templates, around the answer."""

    think: Marker | None = None
    think_end: Marker | None = None
    answer: tuple[Marker, ...] = ()
    answer_end: Marker | None = None
    prefix: str = ""
    """The text before an answer that has no reasoning."""
    prefix_after_reasoning: str = ""

    def is_opened_by(self, prompt: str) -> bool:
        """Tells whether the prompt ends by opening the reasoning."""
        return _ends_with(prompt, self.think)

    def is_closed_by(self, prompt: str) -> bool:
        """Tells whether the prompt ends by closing the reasoning."""
        return _ends_with(prompt, self.think_end)

    @property
    def markers(self) -> list[Marker]:
        return list(filter(None, (self.think, self.think_end, *self.answer, self.answer_end)))


@dataclass(frozen=True)
class CallForm:
    """The format of a model's tool calls: the arguments' style and the markers around them."""

    arguments: Arguments
    heads: tuple[Marker, ...]
    """The opening markers: each variant of the text before the first call's arguments."""
    between: tuple[Marker, ...] = ()
    """The text between one call's arguments and the next one's."""
    end: Marker | None = None
    prefix: str = ""
    """The text that the server writes before the arguments of a forced call."""
    prefix_after_reasoning: str = ""

    @property
    def markers(self) -> list[Marker]:
        return list(filter(None, (*self.heads, *self.between, self.end)))


def _ends_with(text: str, marker: Marker | None) -> bool:
    return bool(marker and compiled(marker.pattern + r"\s*\Z").search(text[-500:]))
