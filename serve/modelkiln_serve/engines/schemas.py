"""Checks that a JSON schema can be enforced, and whether a text fits one."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.lark import LAYOUT, lark_of

MAX_SCHEMA_CHARACTERS = 100_000
_TRIAL_BYTES = 16
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def subschemas(node: Any) -> Iterator[dict[str, Any]]:
    """Yields a schema and each one that is nested in it. References are not followed."""
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from subschemas(node.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(node.get(key), dict):
                yield from subschemas(list(node[key].values()))


def without_redundant_keywords(node: Any, *, is_schema: bool = True) -> Any:
    """Removes `propertyNames: {"type": "string"}`, which holds for every JSON object.

    Zod writes it for each record, and no engine supports the keyword.
    """
    if isinstance(node, list):
        return list(map(without_redundant_keywords, node))
    if not isinstance(node, dict):
        return node
    if not is_schema:
        return {name: without_redundant_keywords(schema) for name, schema in node.items()}
    return {
        key: value
        if key in ("const", "enum")
        else without_redundant_keywords(value, is_schema=key not in _MAPS_OF_SCHEMAS)
        for key, value in node.items()
        if (key, value) != ("propertyNames", {"type": "string"})
    }


def unenforceable(reason: str) -> RefusedError:
    reason = reason.replace("NoExtensionBias", "no text fits it").removesuffix("\n<non-verbose/>")
    return RefusedError(f"The JSON schema cannot be enforced: {reason[:300]}")


class Checker:
    """Tells whether a text fits a schema. Unlike a validator's, its time is bounded."""

    def __init__(self, schema: str) -> None:
        from llguidance import LLMatcher, LLTokenizer

        self._matcher = LLMatcher(LLTokenizer("byte"), lark_of(json.loads(schema)), log_level=0)

    @staticmethod
    def of(schema: dict[str, Any]) -> "Checker":
        """Returns the cached checker of a schema."""
        return _checkers(json.dumps(schema))

    def accepts(self, text: str) -> bool:
        matcher, data = self._matcher.deep_copy(), list(text.encode())
        return bool(matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting())


_checkers = lru_cache(maxsize=32)(Checker)


def require_valid(schema: dict[str, Any]) -> None:
    """Refuses a schema that llguidance cannot compile, or that fails in its first bytes.

    A schema can make this slow, so the server runs it in a renderer process.
    """
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise unenforceable(f"it has over {MAX_SCHEMA_CHARACTERS} characters")
    try:
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=LAYOUT)
    except ValueError as error:
        raise unenforceable(str(error)) from error
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=limits)
    # Some schemas compile, and then fail at their first tokens, when a stream has begun.
    for _ in range(_TRIAL_BYTES):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if fault := matcher.get_error() or (None if allowed else "no text fits it"):
            raise unenforceable(fault)
        if matcher.is_accepting():
            return
        matcher.consume_token((allowed & -allowed).bit_length() - 1)
