"""Writes a reply in the shape of OpenAI's Responses."""

import itertools
import json

from modelkiln_serve.api.blocks import Block, BlockReply, Kind
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.openai.requests import FREE_TEXT
from modelkiln_serve.api.reply import Json
from modelkiln_serve.api.responses.requests import ResponsesRequest
from modelkiln_serve.api.responses.tools import SEARCH, Tool
from modelkiln_serve.api.wire import named_event
from modelkiln_serve.worker.messages import EngineRequest

_ID_PREFIXES: dict[Kind, str] = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXTS: dict[Kind, str] = {"reasoning": "reasoning_text", "text": "output_text"}
# For each type of tool whose calls grow in a stream: their events, and the key of their text.
_CALLS = {
    "function": ("function_call_arguments", "arguments"),
    "custom": ("custom_tool_call_input", "input"),
}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _TEXTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _call(tool: Tool, arguments: str) -> Json:
    """Converts a function call back into a call of the type that the client gave the tool."""
    if tool.type == SEARCH:
        values = json.loads(arguments or "{}")
        return {"type": "tool_search_call", "execution": "client", "arguments": values}
    call = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.type == "function":
        return call | {"type": "function_call", "arguments": arguments}
    text = json.loads(arguments or "{}").get(FREE_TEXT)
    return call | {"type": "custom_tool_call", "input": text if type(text) is str else arguments}


def _block_event(block: Block, event: str, **fields: object) -> Json:
    """Builds a stream event about a block, with the keys that locate the block."""
    place: Json = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    if event.startswith("output_text"):
        place["logprobs"] = []
    return {"type": f"response.{event}", **place, **fields}


class ResponsesReply(BlockReply):
    """Writes a reply's blocks as a response's output items, or as the events of its stream."""

    id_prefix = "resp_"

    def __init__(
        self, body: ResponsesRequest, request: EngineRequest, default_limit: int | None
    ) -> None:
        super().__init__(body.model, request, default_limit)
        self._settings, self._tools, self._numbers = body.echo(), body.offered, itertools.count()
        self._streams_to_codex = body.stream and body.client_metadata is not None
        self._output: list[Json] = []

    def failure(self, error: ApiError) -> bytes:
        return b"".join(map(self._encoded, self._failed(error)))

    def _last_events(self) -> list[Json]:
        # To compact, Codex drops history only until the prompt fits, which leaves no room for the
        # summary. It gives up on an incomplete one, and drops more after an overflow.
        if self._streams_to_codex and self.fills_context:
            message = "The reply does not fit the context that the prompt leaves."
            return self._failed(ApiError(400, message, "input", "context_length_exceeded"))
        return super()._last_events()

    def _failed(self, error: ApiError) -> list[Json]:
        # The protocol puts an error's fields at the event's top level, but the `openai` client
        # raises only if there is an `error` key. So the event has both.
        body = error.body()
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        cut = [self._item(block, "incomplete") for block in self.blocks[len(self._output) :]]
        failed = self._document() | {"status": "failed", "output": self._output + cut}
        failed["error"] = {"code": code, "message": str(error)}
        return [
            body["error"] | body | {"type": "error"},
            {"type": "response.failed", "response": failed},
        ]

    def _encoded(self, event: Json) -> bytes:
        return named_event(event | {"sequence_number": next(self._numbers)})

    @property
    def _status(self) -> str:
        if not self.blocks:
            return "in_progress"
        return "incomplete" if self.latest[0].finish_reason == "length" else "completed"

    def _document(self) -> Json:
        prompt, completion, cached = self.usage
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached or 0, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + completion,
        }
        is_cut = self._status == "incomplete"
        return self._settings | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(self._output),
            "store": False,
            "usage": usage if self.blocks else None,
        }

    def _start(self) -> list[Json]:
        names = ("response.created", "response.in_progress")
        return [{"type": name, "response": self._document()} for name in names]

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "call":
            call = _call(self._tools[block.name], block.text)
            return item | {"call_id": f"call_{block.id}"} | call
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_event(self, block: Block, event: str, status: str) -> Json:
        kind = f"response.output_item.{event}"
        return {"type": kind, "output_index": block.index, "item": self._item(block, status)}

    def _opened(self, block: Block) -> list[Json]:
        events = [self._item_event(block, "added", "in_progress")]
        if block.kind != "call":
            events.append(_block_event(block, "content_part.added", part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> list[Json]:
        if block.kind != "call":
            return [_block_event(block, f"{_TEXTS[block.kind]}.delta", delta=text)]
        if (tool := self._tools[block.name]).type not in _CALLS:
            return []
        (event, key), call = _CALLS[tool.type], _call(tool, text)
        done = _block_event(block, f"{event}.done", name=tool.name, **{key: call[key]})
        return [_block_event(block, f"{event}.delta", delta=call[key]), done]

    def _closed(self, block: Block, *, cut: bool) -> list[Json]:
        events = []
        if block.kind != "call":
            events.append(_block_event(block, f"{_TEXTS[block.kind]}.done", text=block.text))
            events.append(_block_event(block, "content_part.done", part=_part(block)))
        events.append(self._item_event(block, "done", "incomplete" if cut else "completed"))
        self._output.append(events[-1]["item"])
        return events

    def _end(self) -> list[Json]:
        return [{"type": f"response.{self._status}", "response": self._document()}]
