"""Translates a JSON schema's string `pattern` or `format` into XGrammar's EBNF."""

import re
from functools import lru_cache
from itertools import groupby, pairwise

from modelkiln_serve.engines.json_grammar import UnwritableError, literal

OPTION_END = "\0"
"""Marks the end of an alternative, and later becomes an empty rule with a name of its own.

XGrammar mixes up alternatives that share both their starts and their ends.
"""

# Beyond this, only a bare class compiles in reasonable time, so such a string has no escapes.
_MOST_GROUP_REPEATS = 128

_DAY = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d)"
_DATE, _CLOCK = rf"\d{{4}}-({_DAY})", r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_OCTET, _HEX = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", "[0-9a-fA-F]"
_LABEL, _GROUP = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*", f"{_HEX}{{1,4}}"
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most > 1 else f"({_GROUP})?" * most


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_SPAN})?|{_SPAN}|\d+W)",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%{_HEX}{{2}})*",
}

_PART = re.compile(
    r"(?P<open>\((?:\?:|\?P?<\w+>)?)|(?P<count>[*+?]|\{\d+(?:,\d*)?\})\??|(?P<sign>[|)^$])"
    r"|\[\^?(?:\\.|[^\]\\])*\]|\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)|.",
    re.DOTALL,
)
_CODE = re.compile(r"\\[ux]([0-9a-fA-F]{4}|[0-9a-fA-F]{2})")
_ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_SURROGATES, _END = range(0xD800, 0xE000), 0x110000


def pattern_of(pattern: str) -> str:
    """Translates a regular expression into the EBNF of a JSON string's inside.

    As in JSON Schema, any text may stand before and after a pattern that is not anchored.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for part in _PART.finditer(pattern):
        depth += bool(part["open"]) - (part["sign"] == ")")
        if part["sign"] == "|" and not depth:
            branches.append([])
        elif part["count"] and branches[-1][-1:] in ([], ["("]):
            raise UnwritableError("look-around or flags in a pattern")
        elif max(map(int, re.findall(r"\d+", part["count"] or "0") or [0])) > _MOST_GROUP_REPEATS:
            if not (bare := re.match(r"\((\[\S+\])", branches[-1][-1])):
                raise UnwritableError(f"a group that repeats over {_MOST_GROUP_REPEATS} times")
            branches[-1][-1:] = [bare[1], part["count"]]
        else:
            written = "(" if part["open"] else part["count"] or part["sign"]
            branches[-1].append(written or _characters(part[0]))
    return f"({' | '.join(map(_branch, branches))})"


def _branch(parts: list[str]) -> str:
    anything = _characters(r"[\s\S]") + "*"
    before, after = (anything * (anchor not in parts) for anchor in "^$")
    ended = (OPTION_END + p if p in ("|", ")") else p for p in parts if p not in ("^", "$"))
    return " ".join([before, *ended, after, OPTION_END])


@lru_cache(maxsize=1024)
def _characters(atom: str) -> str:
    """Translates a character class or one character, with JSON's escapes where it needs them.

    Unicode is split into ranges at the characters that the atom names, and Python's `re` tests one
    character of each range.
    """
    if re.fullmatch(r"\\[bBAZ1-9]", atom):
        raise UnwritableError(f"{atom} in a pattern")
    try:
        matches = re.compile(atom, re.ASCII).fullmatch
    except re.error as error:
        raise UnwritableError(f"{atom} in a pattern") from error
    named = {*map(ord, atom), *(int(code, 16) for code in _CODE.findall(atom))}
    borders = {*range(129), *named, *(code + 1 for code in named)}
    spans = pairwise(sorted(borders | {_SURROGATES.start, _SURROGATES.stop, _END}))

    def is_allowed(span: tuple[int, int]) -> bool:
        is_plain = span[0] >= ord(" ") and chr(span[0]) not in _ESCAPES
        return is_plain and span[0] not in _SURROGATES and bool(matches(chr(span[0])))

    runs = [list(run) for allowed, run in groupby(spans, is_allowed) if allowed]
    ranges = "".join(rf"\U{run[0][0]:08x}-\U{run[-1][1] - 1:08x}" for run in runs)
    options = [f"[{ranges}]"] * bool(ranges)
    options += [literal(text) for character, text in _ESCAPES.items() if matches(character)]
    if not options:
        raise UnwritableError(f"{atom} in a pattern")
    return f"({' | '.join(options)})"
