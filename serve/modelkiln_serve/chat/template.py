"""Renders a chat with the model's own template, in a sandbox, as transformers does."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelkiln_serve.engines.base import ChatFormat, RefusedError, Tokenizer

Message = dict[str, Any]

MAX_RENDERED_CHARACTERS = 32 * 2**20


class _GenerationTag(jinja2.ext.Extension):
    """Renders only the body of `{% generation %}`, which marks assistant text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Replaces Jinja's `tojson`: it keeps the key order, escapes no HTML and takes generators."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, default=list, **layout)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, which also lets a template change a list of strings."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Kimi's templates keep a queue of call ids.
        is_queue = type(obj) is list and all(isinstance(item, str) for item in obj[:1])
        return (is_queue and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


@lru_cache(maxsize=64)
def compile_template(template: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)


def choose_template(chat_format: ChatFormat, *, with_tools: bool) -> str:
    template = (with_tools and chat_format.tool_template) or chat_format.template
    if not template:
        raise RefusedError(
            "This model has no chat template, so it cannot chat. Use /v1/completions.",
            "messages",
            "no_chat_template",
        )
    return template


def render(
    chat_format: ChatFormat,
    messages: list[Message],
    *,
    tools: list[dict[str, Any]] | None = None,
    variables: dict[str, Any] | None = None,
) -> str:
    """Renders the prompt for the assistant's next turn. A template's error is a RefusedError."""
    template = choose_template(chat_format, with_tools=bool(tools))
    context: dict[str, Any] = {"documents": None, "add_generation_prompt": True}
    context |= chat_format.special_tokens
    context |= {**(variables or {}), "messages": messages, "tools": tools or None}
    parts, length = [], 0
    try:
        for part in compile_template(template).generate(context):
            parts.append(part)
            length += len(part)
            if length > MAX_RENDERED_CHARACTERS:
                raise jinja2.TemplateError(f"over {MAX_RENDERED_CHARACTERS} characters of output")
    except Exception as error:  # A template is a program, and can fail in any way.
        cause = "it needs too much memory" if isinstance(error, MemoryError) else str(error)[:300]
        message = f"The model's chat template cannot render these messages: {cause}"
        raise RefusedError(message, "messages", "chat_template_error") from error
    return "".join(parts)


def render_chat(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> str:
    return render(tokenizer.chat_format, messages, **options)


def chat_ids(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> list[int]:
    """Renders a chat and tokenizes it."""
    # A template writes BOS itself if the model wants one.
    return tokenizer.encode(render_chat(tokenizer, messages, **options), add_special=False)
