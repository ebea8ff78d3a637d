"""Builds a conversation's prompt, the JSON schema of its reply, and the parser's settings."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from modelkiln_serve.chat.dialect import Dialect, dialect_of
from modelkiln_serve.chat.forced import AnswerPrefixes, forced_call
from modelkiln_serve.chat.forms import TextForm
from modelkiln_serve.chat.history import (
    Tool,
    with_parsed_arguments,
    with_short_ids,
    with_tool_listing,
    without_calls,
)
from modelkiln_serve.chat.images import placeholder_of, with_typed_parts
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.chat.shield import Shield, shield_of, unmarked
from modelkiln_serve.chat.template import Message, render
from modelkiln_serve.chat.tools import renderable_tool
from modelkiln_serve.chat.turns import repaired
from modelkiln_serve.engines.base import ChatFormat, RefusedError
from modelkiln_serve.engines.schemas import without_redundant_keywords


@dataclass(frozen=True)
class Conversation:
    """The parts of a request that its prompt depends on, whichever protocol it came by."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    forced: list[Tool] = field(default_factory=list)
    """The tools of which the reply must call one, if `tool_choice` forces a call."""
    calls_forbidden: bool = False
    single_call: bool = False
    schema: dict[str, Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    answer_start: str | None = None
    """The start of the assistant's answer, if the reply is to continue it."""
    image_mark: str | None = None
    """The text that stands for an image in the messages, if the model takes images."""


class Prompt(NamedTuple):
    """A rendered chat, with what is needed to constrain and to parse its reply."""

    texts: list[str]
    """The text, split at each image. Control tokens in the client's text hold a `CUT`."""
    expected: Expectation
    schema: dict[str, Any] | None = None
    prefixes: AnswerPrefixes | None = None
    """Set if the schema applies only once the answer starts: after reasoning, or with no call."""


def build_prompt(chat: Conversation, chat_format: ChatFormat) -> Prompt:
    """Renders a conversation, and decides when its schema applies and how its reply is parsed.

    If the model can neither reason nor call a tool first, the schema applies from the first token.
    Otherwise the worker applies it once the answer starts.
    """
    dialect = dialect_of(chat_format, with_tools=bool(chat.tools))
    mark = chat.image_mark and placeholder_of(dialect.template, chat.image_mark)
    shield = shield_of(dialect.template, chat_format.control_tokens, chat.image_mark or "")
    shown = _shielded(chat, shield)
    try:
        text = _render_without_loss(shown, dialect, mark)
    except RefusedError as error:
        raise RefusedError(unmarked(str(error)), error.param, error.code) from error

    form, schema = dialect.text_form, chat.schema
    expected = Expectation(
        form,
        form.is_opened_by(text),
        dialect.tool_use.form if chat.tools else None,
        {one["function"]["name"]: one["function"].get("parameters", {}) for one in chat.tools},
        single_call=chat.single_call,
    )
    prefixes = AnswerPrefixes(form.prefix, form.prefix_after_reasoning)
    if chat.forced:
        expected, schema, prefixes = forced_call(chat.forced, expected, prefixes)
    elif chat.tools and not expected.call_form:
        raise RefusedError(
            "This model writes tool calls in a form that the server cannot parse. "
            "Force a call with tool_choice instead.",
            "tools",
            "unsupported_parameter",
        )
    if form.is_closed_by(text):
        prefix = (
            prefixes.after_reasoning.lstrip() if text[-1].isspace() else prefixes.after_reasoning
        )
        prefixes, may_reason = prefixes._replace(plain=prefix), False
    else:
        may_reason = form.think_end is not None
    schema = without_redundant_keywords(schema)
    may_call = bool(prefixes.unconstrained or (chat.tools and not chat.forced))
    waits = schema is not None and (may_reason or may_call)
    if shown.answer_start is not None:
        text += _text_before_answer(form, expected, prefixes) + shown.answer_start
        expected = replace(expected, inside_reasoning=False)
    elif schema is not None and not waits:
        text += prefixes.plain
    text = shield.cut(text)
    return Prompt(
        text.split(mark) if mark else [text], expected, schema, prefixes if waits else None
    )


def _shielded(chat: Conversation, shield: Shield) -> Conversation:
    """Marks all of the client's text. Arguments are parsed first, since escapes can hide a tag."""
    return replace(
        chat,
        messages=list(map(shield.marked_message, with_parsed_arguments(chat.messages))),
        tools=shield.marked(chat.tools),
        variables=shield.marked(chat.variables),
        reasoning_effort=shield.marked(chat.reasoning_effort),
        answer_start=shield.marked(chat.answer_start),
    )


def _text_before_answer(form: TextForm, expected: Expectation, prefixes: AnswerPrefixes) -> str:
    """Returns the text that leads from the prompt to the answer, and closes any open reasoning."""
    if expected.inside_reasoning and form.think_end:
        return form.think_end.text + prefixes.after_reasoning
    return prefixes.plain


def _render_without_loss(chat: Conversation, dialect: Dialect, placeholder: str | None) -> str:
    """Renders the chat, in an order of turns and a form of tools that lose no part of it."""
    mark = chat.image_mark

    def show(messages: list[Message], tools: list[Tool]) -> str:
        messages = _adapted(replace(chat, messages=messages, tools=tools), dialect)
        if mark and placeholder != mark:
            messages = [with_typed_parts(one, mark) for one in messages]
        return render(dialect.chat_format, messages, tools=tools, variables=_variables(chat))

    messages = repaired(
        chat.messages, show, has_tools=bool(chat.tools), image_mark=mark, placeholder=placeholder
    )
    return show(messages, [renderable_tool(tool, dialect) for tool in chat.tools])


def _adapted(chat: Conversation, dialect: Dialect) -> list[Message]:
    """Rewrites the history for the template, and describes the tools if it would drop them."""
    messages = chat.messages
    if not chat.tools and not any(m["role"] == "tool" or "tool_calls" in m for m in messages):
        return dialect.conventions.adapt(messages)
    use = dialect.tool_use
    if chat.calls_forbidden or (use.conventions.spelled_out and not chat.tools):
        return dialect.conventions.adapt(without_calls(messages))
    if "[TOOL_CALLS]" in dialect.template:
        messages = with_short_ids(messages)
    messages = use.conventions.adapt(messages)
    if chat.tools and use.example:
        return with_tool_listing(messages, chat.tools, use.example)
    return messages


def _variables(chat: Conversation) -> dict[str, Any]:
    """Passes `reasoning_effort` to the template both as a level and as its two usual switches."""
    if (effort := chat.reasoning_effort) is None:
        return chat.variables
    switches = dict.fromkeys(("enable_thinking", "thinking"), effort not in ("none", "minimal"))
    return switches | {"reasoning_effort": effort} | chat.variables
