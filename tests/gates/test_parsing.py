"""The `tokenizer` gate's round trip of tool calls and reasoning."""

import pytest

from tests.serve.chat.templates import HERMES, THINKS, UNKNOWN, XML
from tests.support.verdicts import verdict


def test_a_healthy_template_passes(parts, planted):
    parts.set("tokenizer.chat_template", XML + THINKS)
    result = verdict(planted(), "tokenizer")
    assert (result.status, result.warnings) == ("passed", [])
    assert result.figures == {"reasoning": True, "tool_calls": "tagged"}


@pytest.mark.parametrize(
    ("template", "call_warning"),
    [
        (UNKNOWN, "only forced calls work"),
        (HERMES.replace("<tool_call>", "<|im_end|>"), "tool calls would reach clients as plain"),
    ],
    ids=["unknown form", "the turn ends before its call"],
)
def test_what_would_not_be_parsed_is_warned_of(parts, planted, template, call_warning):
    parts.set("tokenizer.chat_template", template + "{# <|reason|> #}")
    reasoning, calls = verdict(planted(), "tokenizer").warnings
    assert "reasoning would reach clients as plain text" in reasoning and call_warning in calls
