"""Constrained decoding: llguidance says which tokens keep a reply inside its JSON schema."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from llguidance.llamacpp import lltokenizer_from_vocab

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.llamacpp.sampler import Floats
from modelkiln_serve.engines.llamacpp.tokenizer import GgufTokenizer

# With free whitespace, a small model can fill its whole reply with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)

    def advance(self, token: int) -> str | None:
        """The reason, if the grammar cannot go on."""
        self._matcher.consume_token(token)
        return self._matcher.get_error() or None


class Grammars:
    def __init__(self, tokenizer: GgufTokenizer, stop_ids: frozenset[int]) -> None:
        if not stop_ids:
            raise RefusedError("This model has no stop token, which constrained decoding needs.")
        self._tokenizer = lltokenizer_from_vocab(tokenizer.pointer, eos_token=sorted(stop_ids))
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def constraint(self, schema: dict[str, Any]) -> Constraint:
        return Constraint(self._compiled(json.dumps(schema)).deep_copy())

    def _compile(self, schema: str) -> LLMatcher:
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
        except ValueError as error:
            raise RefusedError(f"The JSON schema cannot be enforced: {error}") from error
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise RefusedError(f"The JSON schema cannot be enforced: {matcher.get_error()[:300]}")
        return matcher
