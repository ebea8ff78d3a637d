"""Finds the JSON schemas that GenAI would take too long to compile.

A compilation cannot be stopped, so its cost is judged beforehand.
"""

import re
from typing import Any

from modelkiln_serve.engines.schemas import subschemas

MAX_STRING_BOUNDS = 20_000
# Each place in a bounded string costs a pass over the vocabulary: 12 ms for 49,000 tokens.
MAX_STRING_PLACES = 2500
# A longer bound costs no more than this one, and equal bounds are compiled once.
MOST_PLACES_OF_ONE = 512
# Time and memory grow with the square of an object's optional properties.
MAX_OPTIONAL = 400

_REPEAT, _CLASS = re.compile(r"(\d{1,12}),?\}"), re.compile(r"\.|\[|\\[wWSD]")


def too_costly(schema: dict[str, Any]) -> str | None:
    """Says which limit a schema exceeds, or returns None."""
    bounds, squares, places = 0, 0, {}
    for node in subschemas(schema):
        pattern, limits = (
            str(node.get("pattern", "")),
            (node.get("minLength"), node.get("maxLength")),
        )
        lengths = [int(one) for one in limits if isinstance(one, int | float)]
        repeats = list(map(int, _REPEAT.findall(pattern)))
        bounds += sum(lengths + repeats)
        counted = (min(one, MOST_PLACES_OF_ONE) for one in (max(lengths, default=0), *repeats))
        places[pattern, str(limits)] = sum(counted) + len(_CLASS.findall(pattern))
        if isinstance(properties := node.get("properties"), dict):
            required = listed if isinstance(listed := node.get("required"), list) else []
            squares += len(properties.keys() - required) ** 2
    if bounds > MAX_STRING_BOUNDS:
        return f"its string lengths add up to {bounds}, over the limit of {MAX_STRING_BOUNDS}"
    if sum(places.values()) > MAX_STRING_PLACES:
        return "it bounds strings in too many different ways; use fewer, or smaller, lengths"
    if squares > MAX_OPTIONAL**2:
        return f"it has too many optional properties; one object may have {MAX_OPTIONAL}"
    return None
