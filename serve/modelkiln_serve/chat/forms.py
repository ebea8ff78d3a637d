"""How a model writes a reply: plain values, which `dialect.py` derives and `reply.py` reads by."""

from dataclasses import dataclass
from typing import Self

from modelkiln_serve.chat.arguments.base import Arguments
from modelkiln_serve.chat.patterns import CALL_ID, NAME, any_start_of, compiled, pattern_of


@dataclass(frozen=True)
class Marker:
    text: str
    """As the template writes it."""
    pattern: str
    least: str | None = None
    """What counts as the marker once `pattern` can no longer match."""

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(text, pattern_of(text))

    @classmethod
    def closing(cls, text: str) -> Self:
        return cls(text, pattern_of(text), any_start_of(text))

    @property
    def first_character(self) -> str:
        """Empty for one that has no sign of its own, and so counts only at the start of a part."""
        return self.text.lstrip()[:1].strip(NAME + CALL_ID)


@dataclass(frozen=True)
class TextForm:
    """The markers around reasoning and around the answer. Most templates have none of the last."""

    think: Marker | None = None
    think_end: Marker | None = None
    answer: tuple[Marker, ...] = ()
    answer_end: Marker | None = None
    lead: str = ""
    """What stands before an answer that has no reasoning."""
    lead_after_reasoning: str = ""

    def is_opened_by(self, prompt: str) -> bool:
        return _ends_with(prompt, self.think)

    def is_closed_by(self, prompt: str) -> bool:
        return _ends_with(prompt, self.think_end)

    @property
    def markers(self) -> list[Marker]:
        return list(filter(None, (self.think, self.think_end, *self.answer, self.answer_end)))


@dataclass(frozen=True)
class CallForm:
    arguments: Arguments
    heads: tuple[Marker, ...]
    """Each way to write all that comes before a first call's arguments."""
    between: tuple[Marker, ...] = ()
    """From one call's arguments to the next one's."""
    end: Marker | None = None
    lead: str = ""
    """What a forced call starts with."""
    lead_after_reasoning: str = ""

    @property
    def markers(self) -> list[Marker]:
        return list(filter(None, (*self.heads, *self.between, self.end)))


def _ends_with(text: str, marker: Marker | None) -> bool:
    return bool(marker and compiled(marker.pattern + r"\s*\Z").search(text[-500:]))
