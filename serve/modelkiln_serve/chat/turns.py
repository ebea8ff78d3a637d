"""Rearranges a chat's turns until the template renders every part of it.

Templates refuse some orders that agents send, and silently drop parts of others. So the chat is
first rendered with a short label for each part, and repaired until every label shows.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import groupby, takewhile

from modelkiln_serve.chat.history import Tool
from modelkiln_serve.chat.samples import tool_of, turn_of
from modelkiln_serve.chat.template import Message
from modelkiln_serve.engines.base import RefusedError

Repair = Callable[[list[Message]], list[Message]]
Render = Callable[[list[Message], list[Tool]], str]

_TOOL_LABEL = "kiln_tool"
_LABEL = re.compile(rf"kiln\d+x\d+x|{_TOOL_LABEL}")


def _joined(messages: list[Message]) -> Message:
    """Merges messages into one, with the role of the first."""

    def all_of(key: str) -> str:
        return "\n\n".join(filter(None, (one.get(key) for one in messages)))

    joined = messages[0] | {"content": all_of("content")}
    if reasoning := all_of("reasoning_content"):
        joined["reasoning_content"] = reasoning
    if calls := [call for one in messages for call in one.get("tool_calls", [])]:
        joined["tool_calls"] = calls
    return joined


def _user_turn(text: str) -> Message:
    return {"role": "user", "content": text}


def _calls_paired(messages: list[Message]) -> list[Message]:
    """Gives each unanswered call a result, and makes a result without a call the user's text."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, lambda one: one["role"] == "tool"):
        if not is_result:
            for message in group:
                turns += [*_missing_results(turns[-1:], []), message]
            continue
        ids = {call["id"] for turn in turns[-1:] for call in turn.get("tool_calls", [])}
        row = list(group)
        results = [one for one in row if one["tool_call_id"] in ids]
        strays = (one["content"] for one in row if one["tool_call_id"] not in ids)
        turns += [*results, *_missing_results(turns[-1:], results)]
        turns += [_user_turn(f"The result of an earlier call is: {text}") for text in strays]
    return [*turns, *_missing_results(turns[-1:], [])]


def _missing_results(turns: list[Message], results: list[Message]) -> list[Message]:
    answered = {result["tool_call_id"] for result in results}
    blank = {"role": "tool", "content": "The call gave no result."}
    return [
        blank | {"tool_call_id": call["id"], "name": call["function"]["name"]}
        for turn in turns
        for call in turn.get("tool_calls", [])
        if call["id"] not in answered
    ]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Gives each of several parallel calls its own turn, just before its result."""
    turns: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            turns += waiting
            waiting = [
                (turn_of() if index else message) | {"tool_calls": [call]}
                for index, call in enumerate(message.get("tool_calls", []))
            ]
            if waiting:
                continue
        elif message["tool_call_id"] in (ids := [one["tool_calls"][0]["id"] for one in waiting]):
            turns.append(waiting.pop(ids.index(message["tool_call_id"])))
        turns.append(message)
    return [*turns, *waiting]


def _one_system_turn(messages: list[Message]) -> list[Message]:
    """Merges the leading system messages, and makes each later one a user message.

    A later one keeps its place, so that the cached prefix stays valid.
    """
    first = list(takewhile(lambda one: one["role"] == "system", messages))
    rest = _no_system_turn(messages[len(first) :])
    return [_joined(first), *rest] if first else rest


def _no_system_turn(messages: list[Message]) -> list[Message]:
    return [one | {"role": "user"} if one["role"] == "system" else one for one in messages]


def _user_first(messages: list[Message]) -> list[Message]:
    """Inserts a user turn if the chat does not start with one, as a shortened history may not."""
    first = list(takewhile(lambda one: one["role"] == "system", messages))
    rest = messages[len(first) :]
    return messages if rest and rest[0]["role"] == "user" else [*first, _user_turn("Go on."), *rest]


def _joined_after(before: str, role: str, messages: list[Message]) -> list[Message]:
    """Merges each turn of `role` into the turn before it, if that has the role `before`."""
    rows: list[list[Message]] = []
    for message in messages:
        if rows and (rows[-1][0]["role"], message["role"]) == (before, role):
            rows[-1].append(message)
        else:
            rows.append([message])
    return [_joined(row) if row[1:] else row[0] for row in rows]


def _images_from_the_user(mark: str, messages: list[Message]) -> list[Message]:
    """Moves other roles' images into a user turn, after any run of tool results has ended."""
    turns: list[Message] = []
    waiting = ""
    for message in messages:
        if waiting and message["role"] != "tool":
            turns.append(_user_turn(waiting))
            waiting = ""
        if message["role"] != "user":
            waiting += mark * message["content"].count(mark)
            message = message | {"content": message["content"].replace(mark, "[Image below]")}
        turns.append(message)
    return [*turns, _user_turn(waiting)] if waiting else turns


def _text_before_its_calls(messages: list[Message]) -> list[Message]:
    """Splits a turn that has both text and calls into two turns."""
    turns: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            turns += [turn_of(content=message["content"]), message | {"content": ""}]
        else:
            turns.append(message)
    return turns


def _repairs(image_mark: str | None) -> list[Repair]:
    """Lists the repairs in the order in which they are tried."""
    return [
        partial(_joined_after, "assistant", "assistant"),
        _calls_paired,
        _one_call_a_turn,
        *([partial(_images_from_the_user, image_mark)] if image_mark else []),
        _one_system_turn,
        _user_first,
        _no_system_turn,
        partial(_joined_after, "user", "user"),
        partial(_joined_after, "tool", "user"),
        _text_before_its_calls,
    ]


def _labelled(messages: list[Message], mark: str | None) -> tuple[list[Message], dict[str, str]]:
    """Replaces a chat's texts with labels, and returns it with the labels that must show.

    Each label maps to a description for an error message. Reasoning, and the text beside a call,
    need not show: many models are trained without them.
    """
    chat, parts = [], {}
    for index, message in enumerate(messages):
        where = f"message {index} ({message['role']})"
        content, calls = message["content"], message.get("tool_calls", [])
        labels = [f"kiln{index}x{number}x" for number in range(len(calls) + 1)]
        images = mark * content.count(mark) if mark else ""
        short = message | {"content": content and labels[0] + images}
        if content.strip() and not calls:
            parts[labels[0]] = f"the text of {where}"
        if message.get("reasoning_content"):
            short["reasoning_content"] = "A thought."
        if calls:
            short["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"key": label}}}
                for call, label in zip(calls, labels[1:], strict=True)
            ]
            parts |= dict.fromkeys(labels[1:], f"a tool call of {where}")
        chat.append(short)
    return chat, parts


def repaired(
    messages: list[Message],
    show: Render,
    *,
    has_tools: bool,
    image_mark: str | None,
    placeholder: str | None,
) -> list[Message]:
    """Returns the messages with only those repairs that the template needs to show them all.

    Raises RefusedError if a part is lost even so. An image is `image_mark` in the messages, and
    `placeholder` in what the template writes.
    """
    if len(messages) == 1 and messages[0]["role"] == "user":
        return messages
    labelled, parts = _labelled(messages, image_mark)
    parts |= {_TOOL_LABEL: "the tools"} if has_tools else {}
    tools = [tool_of(_TOOL_LABEL, {"key": {"type": "string"}})] if has_tools else []
    images = sum(one["content"].count(image_mark) for one in labelled) if image_mark else 0

    def fault(chat: list[Message]) -> RefusedError | None:
        try:
            text = show(chat, tools)
        except RefusedError as error:
            return error
        shown = set(_LABEL.findall(text.lower()))
        lost = [part for label, part in parts.items() if label not in shown]
        if placeholder and text.count(placeholder) < images:
            lost.append("an image")
        if not lost:
            return None
        message = f"The model's chat template leaves out {lost[0]}, in any order of the turns."
        return RefusedError(message, "messages", "chat_template_error")

    needed: list[Repair] = []
    chat, error = labelled, fault(labelled)
    for repair in _repairs(image_mark):
        if error and (changed := repair(chat)) != chat:
            chat, needed, error = changed, [*needed, repair], fault(changed)
    if error:
        raise error
    for repair in needed[:-1]:
        fewer = [one for one in needed if one is not repair]
        needed = needed if fault(_apply(fewer, labelled)) else fewer
    return _apply(needed, messages)


def _apply(repairs: list[Repair], messages: list[Message]) -> list[Message]:
    for repair in repairs:
        messages = repair(messages)
    return messages
