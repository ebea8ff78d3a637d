"""Rewrites a chat's earlier tool calls and results into the shape that a template accepts."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from modelkiln_serve.chat.template import Message

Tool = dict[str, Any]

_TOOL_LISTING = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply in this form:
{example}"""
HERMES_EXAMPLE = """<tool_call>
{"name": "the function's name", "arguments": {"an argument": "its value"}}
</tool_call>"""
_AFTER_RESULTS = (
    "Use this result; do not repeat the call. If you need another function, call it. "
    "Otherwise answer my question in plain words."
)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _hermes(calls: list[Message]) -> str:
    return "\n".join(f"<tool_call>\n{_as_json(call)}\n</tool_call>" for call in calls)


def _lfm(calls: list[Message]) -> str:
    def written(name: str, arguments: dict[str, Any]) -> str:
        pairs = arguments.items()
        return f"{name}({', '.join(f'{key}={_as_json(value)}' for key, value in pairs)})"

    return f"<|tool_call_start|>[{', '.join(written(**call) for call in calls)}]<|tool_call_end|>"


# Some templates list tools but render no `tool_calls`, so the server writes those into `content`.
# Each key is a text in a template's source by which its format is recognized.
WRITERS: dict[str, Callable[[list[Message]], str]] = {
    "<|tool_call|>": lambda calls: f"<|tool_call|>{_as_json(calls)}",
    "List of tools: ": _lfm,
    "<tool_call>": _hermes,
}


@dataclass(frozen=True)
class Conventions:
    """How a template needs messages to differ from OpenAI's shape with arguments as objects."""

    reasoning_key: str = "reasoning_content"
    needs_reasoning: bool = False
    arguments_as_text: bool = False
    null_content: bool = False
    writer: str | None = None
    """The key in WRITERS of the function that writes calls, if the template writes none."""
    spelled_out: bool = False
    """Whether the template knows no tools at all, so that results become user turns."""

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted = [self._adapt(message) for message in messages]
        return _results_as_user_turns(adapted, _tagged_results) if self.spelled_out else adapted

    def _adapt(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message, calls = dict(message), message.get("tool_calls", [])
        reasoning = message.pop("reasoning_content", "")
        # gpt-oss's template refuses a call that comes with both reasoning and content.
        crowded = self.reasoning_key == "thinking" and calls and message["content"]
        if self.needs_reasoning or (reasoning and not crowded):
            message[self.reasoning_key] = reasoning
        if calls and self.writer:
            text = WRITERS[self.writer]([call["function"] for call in message.pop("tool_calls")])
            message["content"] = "\n".join(filter(None, [message["content"], text]))
        elif calls:
            if self.arguments_as_text:
                message["tool_calls"] = list(map(_with_text_arguments, calls))
            if self.null_content:
                message["content"] = message["content"] or None
        return message


def _with_text_arguments(call: Message) -> Message:
    text = _as_json(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": text}}


def _as_object(arguments: str) -> dict[str, Any]:
    """Parses a call's arguments into an object, since many templates take nothing else.

    Malformed arguments are kept under a key, so that the model sees what it got wrong.
    """
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments.strip() or "{}"), dict):
            return parsed
    return {"malformed_arguments": arguments}


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """Parses each call's arguments, and adds the tool's name to each result.

    Templates serialize the arguments themselves, and some need the name in a result.
    """
    names: dict[str, str] = {}

    def parsed(call: Message) -> Message:
        function = call["function"]
        names[call["id"]] = function["name"]
        return call | {"function": function | {"arguments": _as_object(function["arguments"])}}

    def completed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": list(map(parsed, message["tool_calls"]))}
        name = names.get(message.get("tool_call_id", ""))
        return {"name": name} | message if name else message

    return list(map(completed, messages))


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Hashes call ids to nine letters and digits, since Mistral's templates refuse others."""

    def shortened(holder: Message, key: str) -> Message:
        if key not in holder or (len(holder[key]) == 9 and holder[key].isalnum()):
            return holder
        return holder | {key: hashlib.sha256(holder[key].encode()).hexdigest()[:9]}

    return [
        message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else shortened(message, "tool_call_id")
        for message in messages
    ]


def with_tool_listing(messages: list[Message], tools: list[Tool], example: str) -> list[Message]:
    """Describes the tools in the first message, for a template that would drop them."""
    listing = _TOOL_LISTING.format(tools="\n".join(map(_as_json, tools)), example=example)
    # The first message is used whatever its role, since some templates refuse a system turn.
    first = messages[0]
    parts = [first["content"] or "", listing]
    content = "\n\n".join(parts if first["role"] == "system" else reversed(parts))
    return [first | {"content": content}, *messages[1:]]


def without_calls(messages: list[Message]) -> list[Message]:
    """Retells earlier calls and results as plain text, for a turn that must call nothing.

    A model imitates whatever markup it is shown.
    """
    # Some clients use an id again, so each result takes the first call that is still open.
    calls: dict[str, deque[Message]] = defaultdict(deque)
    for call in (call for message in messages for call in message.get("tool_calls", [])):
        calls[call["id"]].append(call["function"])

    def told(results: list[Message]) -> str:
        lines = []
        for result in results:
            waiting = calls[result["tool_call_id"]]
            call = waiting.popleft() if waiting else None
            source = f"{call['name']} with {_as_json(call['arguments'])}" if call else "a function"
            lines.append(f"The result of {source} is: {result['content']}")
        return "\n".join([*lines, "Now answer my question in plain words."])

    plain = [
        {key: value for key, value in message.items() if key != "tool_calls"}
        | {"content": message["content"] or "One moment."}
        if message.get("tool_calls")
        else message
        for message in messages
    ]
    return _results_as_user_turns(plain, told)


def _tagged_results(results: list[Message]) -> str:
    tagged = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    return "\n".join([*tagged, _AFTER_RESULTS])


def _results_as_user_turns(
    messages: list[Message], write: Callable[[list[Message]], str]
) -> list[Message]:
    """Turns each run of tool results into one user turn, as some templates need alternation."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        row = list(group)
        turns += [{"role": "user", "content": write(row)}] if is_result else row
    return turns
