"""Orders of turns that agents send, and that some templates refuse or lose a message of."""

import re
from collections.abc import Callable
from itertools import groupby, takewhile

from modelkiln_serve.chat.calls import CALLS
from modelkiln_serve.chat.samples import Samples, call_id, turn_of
from modelkiln_serve.chat.template import Message

Repair = Callable[[list[Message]], list[Message]]


def _joined(messages: list[Message]) -> Message:
    return messages[0] | {"content": "\n\n".join(one["content"] for one in messages)}


def _one_system_turn(messages: list[Message]) -> list[Message]:
    """A later one keeps its place, as the user's, so that the cached prefix holds."""
    first = list(takewhile(lambda one: one["role"] == "system", messages))
    rest = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[len(first) :]]
    return [_joined(first), *rest] if first else rest


def _user_turns_joined(messages: list[Message]) -> list[Message]:
    turns: list[Message] = []
    for role, group in groupby(messages, lambda one: one["role"]):
        row = list(group)
        turns += [_joined(row)] if role == "user" else row
    return turns


def _text_in_the_result(messages: list[Message]) -> list[Message]:
    rows: list[list[Message]] = []
    for message in messages:
        if rows and (rows[-1][0]["role"], message["role"]) == ("tool", "user"):
            rows[-1].append(message)
        else:
            rows.append([message])
    return [_joined(row) if row[1:] else row[0] for row in rows]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call moves to just before its own result."""
    turns: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            turns += waiting.values()
            calls = message.get("tool_calls", [])
            waiting = {
                call["id"]: (turn_of() if index else message) | {"tool_calls": [call]}
                for index, call in enumerate(calls)
            }
            if len(waiting) > 1:
                continue
            waiting = {}
        elif message["tool_call_id"] in waiting:
            turns.append(waiting.pop(message["tool_call_id"]))
        turns.append(message)
    return [*turns, *waiting.values()]


def _said(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"KilnText{index}"} for index, role in enumerate(roles)]


def _called(count: int) -> list[Message]:
    name, arguments = CALLS[0]
    calls = [(name, {next(iter(arguments)): f"KilnValue{index}"}) for index in range(count)]
    results = (
        {"role": "tool", "name": name, "tool_call_id": call_id(i), "content": f"KilnResult{i}"}
        for i in range(count)
    )
    return [{"role": "user", "content": "Hello"}, turn_of(calls), *results]


# In the order in which they are made, each with a chat that shows whether a template needs it.
_REPAIRS: dict[Repair, list[Message]] = {
    _one_call_a_turn: _called(2),
    _one_system_turn: _said("system", "system", "user", "assistant", "system", "user"),
    _text_in_the_result: _called(1) + _said("user"),
    _user_turns_joined: _said("user", "user"),
}


def repaired(messages: list[Message], samples: Samples) -> list[Message]:
    """A chat that the template takes whole stays as it is."""
    for repair, sample in _REPAIRS.items():
        if (changed := repair(messages)) != messages:
            shown = samples.chat(sample)
            if not all(mark in shown for mark in re.findall(r"Kiln[TVR]\w+", str(sample))):
                messages = changed
    return messages
