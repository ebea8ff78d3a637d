"""Renders sample assistant turns with a template, to learn what the model was trained to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from modelkiln_serve.chat.history import Conventions, Tool
from modelkiln_serve.chat.patterns import atoms, shared_atoms, split_after
from modelkiln_serve.chat.template import Message, render
from modelkiln_serve.engines.base import ChatFormat, RefusedError

QUESTION, THOUGHT, ANSWER = "KilnQuestion", "KilnThought", "KilnAnswer"
THINKING_ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


def tool_of(name: str, properties: dict[str, Any]) -> Tool:
    """Builds a sample tool's definition, whose first property is required."""
    # Some templates need a description of everything.
    described = {key: {"description": "A value."} | schema for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def call_id(index: int) -> str:
    return f"KilnCall{index}"


def turn_of(
    calls: Sequence[tuple[str, dict[str, Any]]] = (), content: str = "", reasoning: str = ""
) -> Message:
    """Builds an assistant message with these calls, content and reasoning."""
    turn: Message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    listed = [
        {"id": call_id(index), "type": "function", "function": {"name": name, "arguments": values}}
        for index, (name, values) in enumerate(calls)
    ]
    return turn | {"tool_calls": listed} if listed else turn


@dataclass(frozen=True)
class Samples:
    """Renders sample chats with one template. A chat that it refuses gives an empty text."""

    chat_format: ChatFormat
    conventions: Conventions
    tools: list[Tool]

    @cached_property
    def prompt(self) -> str:
        """Renders one sample question, with the generation prompt."""
        return self._render([], add_generation_prompt=True)

    def generated_text(self, turn: Message) -> str:
        """Returns the part of a rendered assistant turn that the model would have generated."""
        opening = atoms(self.prompt.rpartition(QUESTION)[2])
        text = self._render([turn], add_generation_prompt=False).rpartition(QUESTION)[2]
        shared = shared_atoms(opening, found := atoms(text))
        # The generation prompt can hold an extra turn of instructions that a finished turn lacks.
        # The two then differ just before the assistant's role name, which is skipped too.
        if shared < len(opening) and found[shared : shared + 1] == opening[-1:]:
            shared += 1
        rest = split_after(text, shared)[1]
        return rest.removeprefix(self.prompt[len(self.prompt.rstrip()) :])

    def _render(self, turns: list[Message], **variables: Any) -> str:
        return self.chat([{"role": "user", "content": QUESTION}, *turns], **variables)

    def chat(self, messages: list[Message], **variables: Any) -> str:
        messages = self.conventions.adapt(messages)
        try:
            return render(
                self.chat_format, messages, tools=self.tools, variables=THINKING_ON | variables
            )
        except RefusedError:
            return ""
