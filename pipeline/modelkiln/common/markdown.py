"""Writes Markdown, escaping users' text so that it cannot become markup."""

import re
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# An underscore between two letters or digits starts no emphasis, as in Q4_K_M.
_MARKUP = re.compile(r"[\\`*\[\]#|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def printable(value: object) -> str:
    """Replaces the control characters that XML forbids and that terminals act on."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", str(value))


def text(value: object) -> str:
    """Escapes a value as one line of Markdown, for a paragraph, a heading or a table cell."""
    line = " ".join(printable(value).split())
    return _MARKUP.sub(r"\\\g<0>", line).translate(_ENTITIES)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(map(text, header)), ["---"] * len(header), *([*map(text, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_block(code: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{printable(code)}\n{fence}"
