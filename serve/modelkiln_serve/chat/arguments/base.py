"""The contract of a style of arguments, and the call that templates are shown to find it."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

Json = dict[str, Any]

# In this order also when a template sorts them.
KEYS = ("kiln_a", "kiln_b", "kiln_c")
SAMPLE: Json = dict(zip(KEYS, ("FirstValue", 7351, "LastValue"), strict=True))


class UnfinishedError(Exception):
    """More text may make it a call."""


class Read(NamedTuple):
    arguments: Json
    end: int
    name: str | None = None
    """If the name is written among the arguments."""


class Arguments(ABC):
    style: str

    @classmethod
    @abstractmethod
    def locate(cls, text: str, name: str) -> tuple[Self, int, int] | None:
        """The style, and the start and end of the first SAMPLE in a template's output."""

    @abstractmethod
    def read(self, text: str, start: int, schema: Json) -> Read:
        """Raises UnfinishedError, or ValueError for what will never be arguments."""

    @property
    def markup(self) -> str:
        """Holds every special token that `read` must see."""
        return ""


def closing_bracket(text: str, start: int, string: str) -> int:
    """The end of the bracket that opens at `start`. `string` matches a string, even a cut one."""
    depth = 0
    for found in re.compile(rf"{string}|([(\[{{])|([)\]}}])", re.DOTALL).finditer(text, start):
        depth += bool(found[1]) - bool(found[2])
        if depth == 0:
            return found.end()
    raise UnfinishedError


def require(text: str, start: int, sign: str) -> int:
    """Where `sign` is, after any whitespace."""
    start = len(text) - len(text[start:].lstrip())
    if start == len(text):
        raise UnfinishedError
    if text[start] != sign:
        raise ValueError(f"no {sign}")
    return start
