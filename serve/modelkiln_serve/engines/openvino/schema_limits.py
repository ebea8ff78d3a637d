"""The JSON schemas that GenAI would not enforce, or would take too long to compile.

A compilation cannot be stopped, so its cost is judged beforehand.
"""

import re
from collections.abc import Iterator
from typing import Any

MAX_STRING_BOUNDS = 20_000
# Each place in a bounded string costs a pass over the vocabulary: 12 ms for 49,000 tokens.
MAX_STRING_PLACES = 2500
# Longer bounds cost no more, and equal ones are compiled once.
_MOST_PLACES_OF_ONE = 400
# Time and memory grow with the square of an object's optional properties.
MAX_OPTIONAL = 400

_IGNORED = frozenset({"multipleOf", "minProperties", "maxProperties", "patternProperties"})
_CONSTRAINTS = frozenset(
    {"properties", "required", "additionalProperties", "items", "prefixItems", "minItems"}
    | {"maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength"}
    | {"maxLength", "pattern", "format", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
)
# GenAI follows one of these and drops the constraints beside it.
_SOLITARY = frozenset({"anyOf", "oneOf", "allOf", "$ref", "pattern", "format"})
_REPEAT, _CLASS = re.compile(r"(\d{1,12}),?\}"), re.compile(r"\.|\[|\\[wWSD]")


def unenforced(schema: dict[str, Any]) -> str | None:
    for node in _subschemas(schema):
        constraints = _CONSTRAINTS & node.keys()
        if ignored := _IGNORED & node.keys():
            return f"OpenVINO GenAI ignores {min(ignored)}"
        if len(constraints) > 1 and constraints & _SOLITARY:
            return f"OpenVINO GenAI cannot combine {' and '.join(sorted(constraints))}"
        if isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1:
            return "OpenVINO GenAI ignores an allOf of several schemas"
        required, properties = node.get("required"), node.get("properties")
        described = list(properties) if isinstance(properties, dict) else []
        if isinstance(required, list) and any(name not in described for name in required):
            return "OpenVINO GenAI ignores a required name that is not in properties"
    return None


def too_costly(schema: dict[str, Any]) -> str | None:
    bounds, squares, places = 0, 0, {}
    for node in _subschemas(schema):
        pattern, limits = (
            str(node.get("pattern", "")),
            (node.get("minLength"), node.get("maxLength")),
        )
        lengths = [int(one) for one in limits if isinstance(one, int | float)]
        repeats = list(map(int, _REPEAT.findall(pattern)))
        bounds += sum(lengths + repeats)
        counted = (min(one, _MOST_PLACES_OF_ONE) for one in (max(lengths, default=0), *repeats))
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


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _subschemas(node.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(node.get(key), dict):
                yield from _subschemas(list(node[key].values()))
