"""Learns how a chat template handles reasoning and tools, by rendering samples through it."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from modelkiln_serve.chat import calls, harmony
from modelkiln_serve.chat.forms import CallForm, TextForm
from modelkiln_serve.chat.history import HERMES_EXAMPLE, WRITERS, Conventions, Tool
from modelkiln_serve.chat.reasoning import derive_text_form
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.chat.round_trip import call_fault
from modelkiln_serve.chat.samples import ANSWER, THOUGHT, Samples, turn_of
from modelkiln_serve.chat.template import choose_template
from modelkiln_serve.engines.base import ChatFormat

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
_PLAIN_TURNS = "{% for message in messages %}{{ message.content }} {% endfor %}"
_QUIRKS: tuple[dict[str, Any], ...] = (
    {},
    {"arguments_as_text": True},
    {"null_content": True},
    {"arguments_as_text": True, "null_content": True},
)


@dataclass(frozen=True)
class ToolUse:
    """How to give earlier tool calls to a template, and how to parse the model's new ones."""

    conventions: Conventions
    form: CallForm | None
    """The format of a call, or None if a sample call does not parse back to itself."""
    example: str | None = None
    """A sample call for the prompt, if the template does not list tools and the server must."""

    @property
    def style(self) -> str:
        if not self.form:
            return "unknown"
        return "described" if self.conventions.spelled_out else self.form.arguments.style


class Dialect:
    """The reasoning and tool-call formats of one chat template, each derived on first use."""

    def __init__(self, template: str, special_tokens: dict[str, str]) -> None:
        self.template, self.chat_format = template, ChatFormat(template, None, special_tokens)

    @cached_property
    def conventions(self) -> Conventions:
        """Finds the key under which the template reads reasoning, for a chat without tools."""
        turns = (turn_of(content=ANSWER, reasoning=THOUGHT), turn_of(calls.CALLS[:1], "", THOUGHT))
        for key in (key for key in _REASONING_KEYS if key in self.template):
            samples = self.samples(Conventions(key))
            if any(THOUGHT in samples.generated_text(turn) for turn in turns):
                return Conventions(key, not samples.generated_text(turn_of(content=ANSWER)))
        return Conventions()

    @cached_property
    def text_form(self) -> TextForm:
        """Returns the markers around reasoning and around the answer."""
        if harmony.is_harmony(self.template):
            return harmony.TEXT_FORM
        return derive_text_form(self.samples(self.conventions), self.template)

    @cached_property
    def lists_tools(self) -> bool:
        """Tells whether the template writes the tools' definitions into the prompt."""
        return calls.NAMES[1] in self.samples(self.conventions, calls.TOOLS).prompt

    @cached_property
    def tool_use(self) -> ToolUse:
        """Derives the format of tool calls, and keeps it only if sample calls parse back."""
        conventions = self._calling_conventions()
        samples = self.samples(conventions, calls.TOOLS)
        if conventions.spelled_out:
            # The server writes these calls itself, so their form is derived with a minimal
            # template. The model's own might refuse the samples.
            plain = Dialect(_PLAIN_TURNS, {}).samples(conventions)
            return ToolUse(
                conventions, calls.derive_call_form(plain, TextForm(), ""), HERMES_EXAMPLE
            )
        form = (
            harmony.CALL_FORM
            if harmony.is_harmony(self.template)
            else calls.derive_call_form(samples, self.text_form, self.template)
        )
        if not form or call_fault(samples, Expectation(self.text_form, call_form=form)):
            return ToolUse(conventions, None)
        return ToolUse(
            conventions, form, None if self.lists_tools else calls.example(samples, form)
        )

    def samples(self, conventions: Conventions, tools: list[Tool] | None = None) -> Samples:
        return Samples(self.chat_format, conventions, tools or [])

    def _calling_conventions(self) -> Conventions:
        """Finds the shape of messages under which the template renders a tool call.

        If there is none, the server writes the calls into the messages' content itself.
        """
        turn, shown = turn_of(calls.CALLS[:1]), None
        for conventions in (replace(self.conventions, **quirk) for quirk in _QUIRKS):
            text = self.samples(conventions, calls.TOOLS).generated_text(turn)
            if calls.locate(text):
                return conventions
            shown = shown or (conventions if calls.NAMES[0] in text else None)
        if self.lists_tools:
            writer = None if shown else next((s for s in WRITERS if s in self.template), None)
            return replace(shown or self.conventions, writer=writer)
        return replace(self.conventions, writer="<tool_call>", spelled_out=True)


def dialect_of(chat_format: ChatFormat, *, with_tools: bool) -> Dialect:
    """Returns the cached dialect of the template that a chat with or without tools uses."""
    template = choose_template(chat_format, with_tools=with_tools)
    return _cached(template, tuple(chat_format.special_tokens.items()))


@lru_cache(maxsize=64)
def _cached(template: str, special_tokens: tuple[tuple[str, str], ...]) -> Dialect:
    return Dialect(template, dict(special_tokens))
