"""Defines the contract of an argument style, and the sample call by which one is detected."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

Json = dict[str, Any]

# The keys are in alphabetical order, since some templates sort them.
KEYS = ("kiln_a", "kiln_b", "kiln_c")
SAMPLE: Json = dict(zip(KEYS, ("FirstValue", 7351, "LastValue"), strict=True))


class UnfinishedError(Exception):
    """The text ends too early to tell whether it is a call, so the parser must wait for more."""


class ParsedArguments(NamedTuple):
    """The parsed arguments of one call, and the offset at which they end."""

    arguments: Json
    end: int
    name: str | None = None
    """The tool's name, if the style writes it among the arguments."""


class Arguments(ABC):
    """A syntax for a tool call's arguments, which can be detected in a template and parsed."""

    style: str

    @classmethod
    @abstractmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        """Finds the first SAMPLE that is written in this style in a template's output.

        Returns the style as this template writes it, with the start and end of the arguments.
        """

    @abstractmethod
    def read(self, text: str, start: int, schema: Json) -> ParsedArguments:
        """Parses the arguments that begin at `start`.

        Raises UnfinishedError if more text is needed, and ValueError if none could make them valid.
        """

    @property
    def markup(self) -> str:
        """Returns a text that holds every special token that must reach `read`."""
        return ""


def closing_bracket(text: str, start: int, string: str) -> int:
    """Returns the offset just after the bracket that closes the one at `start`.

    `string` is a pattern for a string literal, even an unterminated one. Brackets inside it do not
    count.
    """
    depth = 0
    for found in re.compile(rf"{string}|([(\[{{])|([)\]}}])", re.DOTALL).finditer(text, start):
        depth += bool(found[1]) - bool(found[2])
        if depth == 0:
            return found.end()
    raise UnfinishedError


def require(text: str, start: int, sign: str) -> int:
    """Returns the offset of `sign`, which must be the next character after any whitespace."""
    start = len(text) - len(text[start:].lstrip())
    if start == len(text):
        raise UnfinishedError
    if text[start] != sign:
        raise ValueError(f"no {sign}")
    return start
