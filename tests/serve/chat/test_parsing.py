"""Stop strings, reasoning and tool calls come out the same wherever the text is cut."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln_serve.chat.round_trip import parse
from modelkiln_serve.worker.text import ReplyText
from tests.serve.chat.templates import (
    HARMONY,
    HERMES,
    LLAMA3,
    MISTRAL,
    PYTHON,
    THINKS,
    XML,
    expectation,
)

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)

F = '{"name": "f", "arguments": {"text": "} \\" </tool_call>"}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", {"text": '} " </tool_call>'}), ("g", {})
PYTHON_F = ("f", {"text": "it's", "count": 7})
XML_CALL = (
    "<tool_call>\n<function=f>\n<parameter=text>\n007\n</parameter>\n"
    "<parameter=count>\n7\n</parameter>\n</function>\n</tool_call>"
)


def with_tools(template, **more):
    types = {"text": {"type": "string"}, "count": {"type": "integer"}}
    return replace(expectation(template), tools={"f": {"properties": types}, "g": {}}, **more)


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>", "", [CALL_F]),
        (HERMES, f"Sure.\n<tool_call>{F}</tool_call>\n<tool_call>{G}", "Sure.", [CALL_F, CALL_G]),
        (HERMES, f"<tool_call>{G}</tool_call>\nDone.", "Done.", [CALL_G]),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', "", [CALL_G]),
        (LLAMA3, G, "", [CALL_G]),
        (LLAMA3, f"<|python_tag|>{F}; {G}", "", [CALL_F, CALL_G]),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        (MISTRAL, f"One moment. [TOOL_CALLS][{G}]", "One moment.", [CALL_G]),
        (XML, XML_CALL, "", [("f", {"text": "007", "count": 7})]),
        (PYTHON, "<|call|>[f(text='it's', count=7), g()]", "", [PYTHON_F, CALL_G]),
        (HARMONY, "<|channel|>commentary to=functions.g json<|message|>{}", "", [CALL_G]),
        (HARMONY, " to=functions.g<|channel|>commentary<|message|>{}", "", [CALL_G]),
    ],
)
def test_calls_are_found(form, text, content, calls):
    assert parse(with_tools(form), [text]) == ("", content, calls)
    assert parse(with_tools(form), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "a < b, and <tool is no call "),
        (HERMES, '<tool_call>\n{"name": "f", "argu'),
        (HERMES, "Use <tool_call> tags."),
        (HERMES, '<tool_call>{"name": "unknown"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, "<tool_call>{not json}</tool_call>"),
        (HERMES, G),
        (LLAMA3, '{"name": "Ada", "age": 36}'),
        (LLAMA3, f" Write {G}"),
        (MISTRAL, "[1, 2]"),
        (XML, XML_CALL.partition("<parameter=count>")[0]),
        (PYTHON, "<|call|>[f(text=open('secret').read())]"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    assert parse(with_tools(form), [text]) == parse(with_tools(form), text) == ("", text, [])


def test_without_parallel_calls_only_the_first_counts():
    assert parse(with_tools(LLAMA3, single_call=True), f"{F};{G}") == ("", "", [CALL_F])


@pytest.mark.parametrize(
    ("inside", "text", "reasoning", "content"),
    [
        (False, "<think>\nIs it? Yes.\n</think>\n\nYes.", "Is it? Yes.", "Yes."),
        (True, "Hm </b>\n</think>Yes </think>", "Hm </b>", "Yes </think>"),
        (False, "<think>Cut sh</thi", "Cut sh</thi", ""),
        (False, " No <think> here", "", " No <think> here"),
        (False, "<thi", "", "<thi"),
    ],
)
def test_reasoning_is_split_out(inside, text, reasoning, content):
    expected = replace(expectation(HERMES + THINKS), inside_reasoning=inside)
    assert parse(expected, [text]) == parse(expected, text) == (reasoning, content, [])


def test_harmonys_channels_are_told_apart():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."
    )
    assert (
        parse(expectation(HARMONY), [text])
        == parse(expectation(HARMONY), text)
        == ("Hm.", "Yes.", [])
    )


def test_a_call_that_is_only_thought_about_is_not_made():
    thought = f"<tool_call>{F}</tool_call>"
    text = f"<think>{thought}</think>\n<tool_call>{G}</tool_call>"
    assert parse(with_tools(HERMES + THINKS), text) == (thought, "", [CALL_G])


FRAGMENTS = [F, G, "<think>", "</think>", *'{}"\\< \na', *"[],;"]
FRAGMENTS += ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "<|call|>[", "g()"]
FRAGMENTS += ["f(text='", "')", *XML_CALL.split("\n")]


@seeded
@given(
    st.sampled_from([HERMES, LLAMA3, MISTRAL, PYTHON, XML]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join),
    st.integers(1, 9),
)
def test_cuts_do_not_change_the_parse(form, text, size):
    expected = with_tools(form + THINKS)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert parse(expected, pieces) == parse(expected, [text])


@seeded
@given(
    st.text("ab é🦙", max_size=20),
    st.lists(st.text("ab é🦙", min_size=1, max_size=4), max_size=3),
    st.integers(1, 5),
)
def test_text_ends_before_the_first_stop_string(text, stops, size):
    reply, data, sent = ReplyText(tuple(stops)), text.encode(), ""
    for start in range(0, len(data), size):
        if not reply.stopped:
            reply.add(data[start : start + size])
            sent += reply.take(last=False)
    sent += reply.take(last=True)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            assert (sent, bool(reply.stopped)) == (text[: end - max(lengths)], True)
            return
    assert (sent, reply.stopped) == (text, None)
