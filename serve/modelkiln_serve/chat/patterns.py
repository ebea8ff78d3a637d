"""Turns text that a template wrote into regular expressions that allow any whitespace.

Text is compared in atoms: a tag, a word or one other character. So no pattern starts or ends inside
a tag.
"""

from functools import lru_cache

import regex

# Private-use characters that stand for what differs from one call to the next.
NAME, CALL_ID, TYPE = "\ue000", "\ue001", "\ue002"

_PLACEHOLDERS = {NAME: r"(?P<name>[\w.-]++)", CALL_ID: r"[\w:.-]*+", TYPE: r"(?P<type>\w+)"}
_ATOM = regex.compile(r"<[^<>\s\ue000-\ue002]+>|\[[A-Z_/]+\]|\w+|\S")


def atoms(text: str) -> list[str]:
    """Splits a text into tags, words and single other characters, and drops its whitespace."""
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return len(atom) > 2 and atom[0] in "<["


def shared_atoms(first: list[str], second: list[str]) -> int:
    """Returns the length of the common prefix of two lists of atoms."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def split_after(text: str, count: int) -> tuple[str, str]:
    """Splits a text after its first `count` atoms."""
    ends = [0, *(found.end() for found in _ATOM.finditer(text))]
    end = ends[min(count, len(ends) - 1)]
    return text[:end], text[end:]


def without_start(text: str, start: str) -> str:
    """Removes a prefix from a text if it has it, whatever the whitespace in either."""
    count = len(atoms(start))
    return split_after(text, count)[1] if atoms(text)[:count] == atoms(start) else text


def _parts(text: str) -> list[str]:
    # A number in a call's markup is the call's index, so any number matches.
    return [
        _PLACEHOLDERS.get(a) or (r"\d+" if a.isdecimal() else regex.escape(a)) for a in atoms(text)
    ]


def pattern_of(text: str) -> str:
    """Returns a pattern for the text's atoms, with any whitespace between them."""
    return r"\s*".join(_parts(text))


def any_start_of(text: str) -> str:
    """Returns a pattern for one or more of the first atoms, as a reply omits its stop token."""
    first, *others = _parts(text)
    return first + "".join(rf"(?:\s*{part}" for part in others) + ")?" * len(others)


@lru_cache(maxsize=1024)
def compiled(pattern: str) -> regex.Pattern[str]:
    """Compiles a pattern with `regex`, which unlike `re` can report a partial match."""
    return regex.compile(pattern, regex.DOTALL)
