"""Keeps a reply inside its JSON schema, with llguidance saying which tokens may come next."""

import json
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
# A reply that indents its JSON has begun to by then.
_TOKENS_TO_SHOW_LAYOUT = 2


class Constraint:
    """Follows one reply through its grammar."""

    def __init__(self, matcher: LLMatcher, usual: LLMatcher, tokenizer: LLTokenizer) -> None:
        """Takes two matchers. `usual` allows one layout and order of keys, so it foretells more."""
        self._matcher, self._usual, self._tokenizer = matcher, usual, tokenizer
        self._length = 0

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._usual.deep_copy(), self._tokenizer)

    def mask(self, logits: Floats) -> str | None:
        """Masks the tokens that are not allowed. Returns the reason if the grammar is stuck."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)
        return self._matcher.get_error() or (None if allowed.any() else "no text fits it")

    def forced(self) -> list[int]:
        """Returns the tokens that the schema foretells, with the usual punctuation after them.

        Without that, the last token would be wrong, since a quote joins with what follows it.
        """
        has_usual_layout = self._length >= _TOKENS_TO_SHOW_LAYOUT and not self._usual.is_error()
        matcher = self._usual if has_usual_layout else self._matcher
        if not (text := matcher.compute_ff_bytes()):
            return []
        certain = matcher.compute_ff_tokens()
        rest = text[len(self._tokenizer.decode_bytes(certain)) :]
        for ending in _AFTER_A_QUOTE if text.endswith(b'"') and matcher is self._matcher else ():
            tokens = [*certain, *self._tokenizer.tokenize_bytes(rest + ending)]
            if tokens == self.allowed_start(tokens):
                return tokens
        return [*certain, *self._tokenizer.tokenize_bytes(rest)]

    def allowed_start(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def advance(self, token: int) -> str | None:
        """Takes the reply's next token. Returns the reason if the grammar cannot go on."""
        self._matcher.consume_token(token)
        self._usual.consume_token(token)
        self._length += 1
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
            usual = LLMatcher.grammar_from_json_schema(schema, overrides=LAYOUT)
        except ValueError as error:
            raise unenforceable(str(error)) from error
        strict = self._matcher(usual)
        return Constraint(self._matcher(lark_of(json.loads(schema))), strict, self._tokenizer)

    def _matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if fault := matcher.get_error():
            raise unenforceable(fault)
        return matcher
