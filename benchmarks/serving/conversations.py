"""Agents' conversations, made of Python's own library: its functions as tools, its code as results.

Tools and calls are plain text, so that every server renders the same prompt. The history is
scripted, so that it does not depend on what a server replied.
"""

import importlib
import inspect
import json
import random
from collections.abc import Iterator
from functools import cache
from typing import Any

from benchmarks.serving.load import Chat, fresh_chat
from benchmarks.serving.tasks import MODULES, library_functions

_TOOL_CHARACTERS = 5000
_EARLIER_CALLS = 2
_ROLES = ("Fix bugs", "Review changes", "Write tests")


@cache
def _tools() -> list[str]:
    found = []
    for module in map(importlib.import_module, MODULES):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            keys = {key: {"type": "string"} for key in inspect.signature(function).parameters}
            if 0 < len(about := " ".join((function.__doc__ or "").split())) < 400:
                parameters = {"type": "object", "properties": keys}
                tool = {"name": name, "description": about, "parameters": parameters}
                found.append(json.dumps(tool))
    return found


def _system_prompt(source: random.Random, role: str) -> str:
    text, unused = f"{role}, with these tools.\n", source.sample(_tools(), len(_tools()))
    while len(text) < _TOOL_CHARACTERS:
        text += f"\n{unused.pop()}"
    return text


def _call_and_result(source: random.Random) -> Chat:
    code, _ = source.choice(library_functions())
    call: dict[str, Any] = {"name": "read", "arguments": {"symbol": code[4 : code.index("(")]}}
    return [
        {"role": "assistant", "content": f"<tool_call>\n{json.dumps(call)}\n</tool_call>"},
        {"role": "user", "content": f"<tool_response>\n{code}\n</tool_response>"},
    ]


def requests(seed: str, turns: int, *, same_tools: bool) -> Iterator[tuple[str, Chat]]:
    """Yields the kind and the chat of each request: three agents in turn, and one aside each."""
    source = random.Random(f"{seed} {same_tools}")
    systems = [_system_prompt(source, role) for role in _ROLES]
    chats = []
    for system in [systems[0]] * len(systems) if same_tools else systems:
        task = f"Look into report {source.randrange(10**6)}, about {source.choice(MODULES)}."
        chats.append([{"role": "system", "content": system}, {"role": "user", "content": task}])
        for _ in range(_EARLIER_CALLS):
            chats[-1] += _call_and_result(source)
    for turn in range(turns):
        for chat in chats:
            yield "later turn" if turn else "first turn", list(chat)
            yield "side request", fresh_chat(source)
            chat += _call_and_result(source)
