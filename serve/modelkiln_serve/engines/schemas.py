"""What no engine can enforce. A schema can make this check slow, so it runs where that is safe."""

import json
from typing import Any

from modelkiln_serve.engines.base import RefusedError

MAX_SCHEMA_CHARACTERS = 100_000
# With free whitespace, a small model can fill its whole reply with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REHEARSED_BYTES = 16


def unenforceable(reason: str) -> RefusedError:
    reason = reason.replace("NoExtensionBias", "no text fits it").removesuffix("\n<non-verbose/>")
    return RefusedError(f"The JSON schema cannot be enforced: {reason[:300]}")


def require_valid(schema: dict[str, Any]) -> None:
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
    for _ in range(_REHEARSED_BYTES):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if fault := matcher.get_error() or (None if allowed else "no text fits it"):
            raise unenforceable(fault)
        if matcher.is_accepting():
            return
        matcher.consume_token((allowed & -allowed).bit_length() - 1)
