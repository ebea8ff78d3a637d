"""Writes the numbers between two bounds in XGrammar's EBNF, digit by digit."""

import math
from collections.abc import Iterator
from fractions import Fraction

from modelkiln_serve.engines.json_grammar import Json, UnwritableError

_WHOLE = '"-"? ("0" | [1-9] [0-9]*)'
_FRACTION = '("." [0-9]+)?'
# The most decimals of a number that has a bound, and the largest bound that is compared.
_MOST_DECIMALS, _LARGEST = 8, 10**20


def number_options(schema: Json) -> list[str]:
    """Returns EBNF alternatives that together match the numbers that a schema allows."""
    is_whole = schema["type"] == "integer"
    if schema.keys() == {"type"}:
        return [_WHOLE if is_whole else f'{_WHOLE} {_FRACTION} ([eE] ("+" | "-")? [0-9]+)?']
    bounds = {key: Fraction(str(value)) for key, value in schema.items() if key != "type"}
    # Numbers with more digits than this are beyond every bound, so they need no comparing.
    digits = len(str(min(_LARGEST, max(abs(int(bound)) for bound in bounds.values()))))
    options: list[str] = []
    for decimals in range(1 if is_whole else _MOST_DECIMALS + 1):
        low, high = _scaled(bounds, 10**decimals, 10 ** (digits + decimals) - 1)
        options += _between(max(low, 0), high, decimals)
        options += (f'"-" {one}' for one in _between(max(-high, 1), -low, decimals))
    longer = f"[1-9] [0-9]{{{digits},}} {_FRACTION * (not is_whole)}"
    if not bounds.keys() & {"maximum", "exclusiveMaximum"}:
        options.append(longer)
    if not bounds.keys() & {"minimum", "exclusiveMinimum"}:
        options.append(f'"-" {longer}')
    if not options or low > 10 ** (digits + decimals) or high < -(10 ** (digits + decimals)):
        raise UnwritableError("bounds that are this close or this large")
    return options


def _scaled(bounds: dict[str, Fraction], scale: int, limit: int) -> tuple[int, int]:
    """Returns the least and the greatest whole number that is in bounds once divided by `scale`."""
    lows, highs = [-limit], [limit]
    for keyword, bound in bounds.items():
        below, above = math.floor(bound * scale), math.ceil(bound * scale)
        lows += {"minimum": [above], "exclusiveMinimum": [below + 1]}.get(keyword, [])
        highs += {"maximum": [below], "exclusiveMaximum": [above - 1]}.get(keyword, [])
    return max(lows), min(highs)


def _between(low: int, high: int, decimals: int) -> Iterator[str]:
    """Yields digit patterns that together match `low` to `high`, divided by 10^decimals.

    Each has fixed leading digits, a range for one digit, and then any digits.
    """
    while low <= high:
        text, free = f"{low:0{decimals + 1}}", 0
        while (
            free + 1 < len(text) and text[-free - 1] == "0" and low + 10 ** (free + 1) - 1 <= high
        ):
            free += 1
        first = int(text[-free - 1])
        count = min(10 - first, (high - low + 1) // 10**free)
        places = [f'"{digit}"' for digit in text[: -free - 1]]
        places += [f"[{first}-{first + count - 1}]", *["[0-9]"] * free]
        if decimals:
            places.insert(-decimals, '"."')
        yield " ".join(places)
        low += count * 10**free
