"""Keeps a reply inside its JSON schema, with llguidance saying which tokens may come next."""

import json
import re
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.lark import LAYOUT, lark_of
from modelkiln_serve.engines.llamacpp.sampler import Floats
from modelkiln_serve.engines.llamacpp.tokenizer import GgufTokenizer
from modelkiln_serve.engines.schemas import unenforceable

_AFTER_A_QUOTE = b': "', b":", b","
_KEY_OPENING = re.compile(rb'[{,](\s+")')
_REMEMBERED_BYTES = 512


class Constraint:
    """Follows one reply through its grammar."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer
        self._recent = b""
        """The end of the reply, which shows its layout."""

    def copy(self) -> "Constraint":
        """Returns a constraint for a new reply. This one must not have been advanced."""
        return Constraint(self._matcher.deep_copy(), self._tokenizer)

    def mask(self, logits: Floats) -> str | None:
        """Masks the tokens that are not allowed. Returns the reason if the grammar is stuck."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)
        return self._matcher.get_error() or (None if allowed.any() else "no text fits it")

    def forced(self) -> list[int]:
        """Returns the tokens that the schema forces, or that the reply's layout foretells."""
        if not (text := self._matcher.compute_ff_bytes()):
            return self._next_key_opening()
        certain = self._matcher.compute_ff_tokens()
        rest = text[len(self._tokenizer.decode_bytes(certain)) :]
        # A quote joins with the punctuation after it, so alone it would be the wrong token.
        for ending in _AFTER_A_QUOTE if text.endswith(b'"') else ():
            tokens = [*certain, *self._tokenizer.tokenize_bytes(rest + ending)]
            if tokens == self.allowed_start(tokens):
                return tokens
        return [*certain, *self._tokenizer.tokenize_bytes(rest)]

    def _next_key_opening(self) -> list[int]:
        """After a comma, returns the indentation and the quote that opened the last key."""
        openings = _KEY_OPENING.findall(self._recent) if self._recent.endswith(b",") else []
        # A line break is allowed only outside a string.
        if not openings or not self.allowed_start(self._tokenizer.tokenize_bytes(b"\n")):
            return []
        return list(self._tokenizer.tokenize_bytes(openings[-1]))

    def allowed_start(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def advance(self, token: int) -> str | None:
        """Takes the reply's next token. Returns the reason if the grammar cannot go on."""
        self._matcher.consume_token(token)
        self._recent = (self._recent + self._tokenizer.decode_bytes([token]))[-_REMEMBERED_BYTES:]
        return self._matcher.get_error() or None


class Grammars:
    def __init__(self, tokenizer: GgufTokenizer, stop_ids: frozenset[int]) -> None:
        if not stop_ids:
            raise RefusedError("This model has no stop token, which constrained decoding needs.")
        self._tokenizer = lltokenizer_from_vocab(tokenizer.pointer, eos_token=sorted(stop_ids))
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def constraint(self, schema: dict[str, Any]) -> Constraint:
        """Returns a schema's compiled constraint. It is shared, so a reply works on a copy."""
        return self._compiled(json.dumps(schema))

    def _compile(self, schema: str) -> Constraint:
        try:
            whole = LLMatcher.grammar_from_json_schema(schema, overrides=LAYOUT)
        except ValueError as error:
            raise unenforceable(str(error)) from error
        # llguidance's own reading of the schema finds faults that our grammar takes on trust.
        self._matcher(whole)
        return Constraint(self._matcher(lark_of(json.loads(schema))), self._tokenizer)

    def _matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if fault := matcher.get_error():
            raise unenforceable(fault)
        return matcher
