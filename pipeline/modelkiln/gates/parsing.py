"""Checks, for `tokenizer`, that the template's tool calls and reasoning parse back.

The text goes through the artifact's own tokens, of which a reply leaves out the special ones.
"""

import codecs
import re
from collections.abc import Iterator
from functools import partial

from modelkiln.common.findings import Findings
from modelkiln_serve.chat.dialect import dialect_of
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.chat.round_trip import call_fault, reasoning_fault
from modelkiln_serve.engines.base import Tokenizer

_REASONING_TAG = re.compile(
    r"<[^<>\s]*(?i:think|thought|reason)[^<>\s]*>|\[[A-Z_ ]*(?:THINK|FINAL RESPONSE)[A-Z_ ]*\]"
)
_REMEDY = "give the recipe a chat_template that writes them otherwise, or not at all"


def check_parsing(tokenizer: Tokenizer, findings: Findings) -> None:
    cut = partial(_as_generated, tokenizer)
    dialect = dialect_of(tokenizer.chat_format, with_tools=False)
    form = dialect.text_form
    fault = reasoning_fault(dialect.samples(dialect.conventions), Expectation(form), cut)
    if fault:
        findings.fail(f"its reasoning would reach clients as plain text: {fault}; {_REMEDY}")
    elif not form.think_end and (tag := _REASONING_TAG.search(dialect.template)):
        # Only a guess from a tag's name: the model may not reason at all.
        findings.warn(
            f"any reasoning would reach clients as plain text: the template has {tag[0]!a}, and "
            "shows no way to tell it from the answer"
        )
    findings.figures["reasoning"] = bool(form.think_end and not fault)

    dialect = dialect_of(tokenizer.chat_format, with_tools=True)
    use = dialect.tool_use
    if not use.form:
        findings.warn(
            "its tool calls are in a form that the server cannot parse, so only forced calls work"
        )
    elif not use.conventions.spelled_out:
        expected = Expectation(dialect.text_form, call_form=use.form)
        if fault := call_fault(dialect.samples(use.conventions), expected, cut):
            findings.fail(f"its tool calls would reach clients as plain text: {fault}; {_REMEDY}")
    findings.figures["tool_calls"] = use.style


def _as_generated(tokenizer: Tokenizer, text: str, markers: str) -> Iterator[str]:
    """Yields a text as the server would stream it: token by token, up to a stop token."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    after_special = True
    for token in tokenizer.encode(text, add_special=False):
        if token in tokenizer.stop_ids:
            return
        piece, special = tokenizer.piece(token), tokenizer.is_special(token)
        # SentencePiece adds this space when it reads a text; a model does not write it.
        if after_special and tokenizer.adds_leading_space:
            piece = piece.removeprefix(b" ")
        if not special or piece.decode(errors="replace") in markers:
            yield decoder.decode(piece)
        after_special = special
