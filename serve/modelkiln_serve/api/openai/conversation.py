"""Translates a chat request into a `Conversation`, which is all that its prompt depends on."""

from modelkiln_serve.api.errors import quoted
from modelkiln_serve.api.openai.requests import (
    AllowedTools,
    ChatMessage,
    ChatRequest,
    ContentPart,
    Tool,
)
from modelkiln_serve.chat import history
from modelkiln_serve.chat.images import IMAGE_MARK
from modelkiln_serve.chat.prompt import Conversation
from modelkiln_serve.chat.template import Message
from modelkiln_serve.engines.base import RefusedError


def conversation_of(request: ChatRequest, *, is_vision: bool) -> Conversation:
    """Flattens a request's messages to text, and applies its `tool_choice` to its tools."""
    if taken := request.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise RefusedError(f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs")
    (tools, forced), schema = _tools(request), request.response_format.required_schema()
    messages, start = [_message(message) for message in request.messages], None
    if request.continue_final_message:
        if forced or schema is not None:
            message = "A last message cannot be continued under a schema or a forced call."
            raise RefusedError(message, "messages")
        *messages, last = messages
        if last["role"] != "assistant" or "tool_calls" in last or not messages:
            message = "Only an assistant's text, after another message, can be continued."
            raise RefusedError(message, "messages")
        start = last["content"]
    return Conversation(
        messages,
        tools,
        forced,
        calls_forbidden=request.tool_choice == "none",
        single_call=not request.parallel_tool_calls or isinstance(request.tool_choice, Tool),
        schema=schema,
        variables=request.chat_template_kwargs,
        reasoning_effort=request.reasoning_effort,
        answer_start=start,
        image_mark=IMAGE_MARK if is_vision else None,
    )


def _tools(request: ChatRequest) -> tuple[list[history.Tool], list[history.Tool]]:
    """Returns the tools that the model is shown, and those of which it must call one."""
    tools = [tool.model_dump(exclude_none=True) for tool in request.tools]

    def named(wanted: list[Tool]) -> list[history.Tool]:
        names = {tool.function.name for tool in wanted}
        if absent := names - {tool.function.name for tool in request.tools}:
            message = f"tool_choice names {quoted(min(absent))}, which is not in tools."
            raise RefusedError(message, "tool_choice")
        return [tool for tool in tools if tool["function"]["name"] in names]

    choice = request.tool_choice
    if isinstance(choice, Tool):
        return tools, named([choice])
    if isinstance(choice, AllowedTools):
        tools, choice = named(choice.tools), choice.mode
    if choice == "required" and not tools:
        raise RefusedError("tool_choice is required, but there are no tools.", "tool_choice")
    return [] if choice == "none" else tools, tools if choice == "required" else []


def _message(message: ChatMessage) -> Message:
    result: Message = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _as_text(message.content or []),
    }
    result |= message.model_dump(
        include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    if message.tool_calls:
        result["tool_calls"] = [
            {"id": call.id, "type": "function", "function": call.function.model_dump()}
            for call in message.tool_calls
        ]
    return result


def _as_text(parts: list[ContentPart]) -> str:
    """Joins content parts into one text, with a mark for each image.

    A newline separates two texts. What stands around an image is up to the template.
    """
    pieces = []
    for index, part in enumerate(parts):
        if index and not (part.image_url or parts[index - 1].image_url):
            pieces.append("\n")
        pieces.append(IMAGE_MARK if part.image_url else part.text)
    return "".join(pieces)
