"""`python -m benchmarks.serving.templates`: the tool calls of each of llama.cpp's chat templates.

A template round-trips if calls that it renders parse back to the same names and arguments, whole
and in pieces of 1 and of 3 characters, and if it can show the model a call's result.
"""

import json
import re
from collections import Counter
from functools import partial

from modelkiln.formats.gguf.toolchain import converter_folder
from modelkiln_serve.chat.dialect import dialect_of
from modelkiln_serve.chat.prompt import Conversation, build_prompt
from modelkiln_serve.chat.round_trip import call_fault
from modelkiln_serve.chat.samples import tool_of
from modelkiln_serve.chat.tools import renderable_tool
from modelkiln_serve.engines.base import ChatFormat, RefusedError

NOT_ROUND_TRIPS = ("no tools", "described", "refused", "misread")

_NOTE = {
    "text": 'Say "hi", (it\'s) {fine}\nat 5 > 4 🦙',
    "zip": "01310",
    "size": 2.5,
    "urgent": False,
    "place": {"city": "Rome", "floors": [1, 2]},
}
_PLACE = {"city": {"type": "string"}, "floors": {"type": "array", "items": {"type": "integer"}}}
_TYPES = {"text": "string", "zip": "string", "size": "number", "urgent": "boolean"}
_PROPERTIES = {key: {"type": name} for key, name in _TYPES.items()}
TOOLS = [
    tool_of("add_note", _PROPERTIES | {"place": {"type": "object", "properties": _PLACE}}),
    tool_of("get_time", {}),
]
_CALL = {"name": "add_note", "arguments": json.dumps(_NOTE)}
LOOP = [
    {"role": "user", "content": "Note it."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call_1", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "KilnResult"},
]


def templates() -> dict[str, ChatFormat]:
    files = sorted((converter_folder() / "models" / "templates").glob("*.jinja"))
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return {file.stem: ChatFormat(file.read_text("utf-8"), None, tokens) for file in files}


def in_pieces(size: int, text: str, markers: str = "") -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def outcome(chat_format: ChatFormat) -> tuple[str, str]:
    """The style of its arguments or one of NOT_ROUND_TRIPS, and why."""
    if not re.search(r"\btools\b|\btool_calls\b", chat_format.template or ""):
        return "no tools", ""
    try:
        prompt = build_prompt(Conversation(LOOP, TOOLS), chat_format)
    except RefusedError as error:
        return "refused", str(error)
    if "KilnResult" not in prompt.texts[0] or "get_time" not in prompt.texts[0]:
        return "misread", "the prompt lacks the result or the tools"
    dialect = dialect_of(chat_format, with_tools=True)
    if dialect.tool_use.conventions.spelled_out:
        return "described", "it writes no calls, so the server describes the Hermes form"
    tools = [renderable_tool(tool, dialect) for tool in TOOLS]
    samples = dialect.samples(dialect.tool_use.conventions, tools)
    expected = build_prompt(Conversation(LOOP[:1], TOOLS), chat_format).expected
    for size in (1, 3, 10**6):
        calls = [("add_note", _NOTE), ("get_time", {})]
        if fault := call_fault(samples, expected, partial(in_pieces, size), tools, calls):
            return "misread", fault
    return dialect.tool_use.style, ""


def main() -> None:
    outcomes = {name: outcome(chat_format) for name, chat_format in templates().items()}
    for name, (kind, why) in outcomes.items():
        print(f"{name:55} {kind:10} {why}")
    counts = Counter(kind for kind, _ in outcomes.values())
    good = sum(count for kind, count in counts.items() if kind not in NOT_ROUND_TRIPS)
    with_tools = len(outcomes) - counts["no tools"]
    print(f"\n{dict(counts)}\n{good} of the {with_tools} with tools round-trip")


if __name__ == "__main__":
    main()
