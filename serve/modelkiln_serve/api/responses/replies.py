"""A reply in the shape of OpenAI's Responses."""

import itertools

from modelkiln_serve.api.blocks import Block, BlockReply, Kind
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.reply import Json
from modelkiln_serve.api.wire import named_event
from modelkiln_serve.worker.messages import EngineRequest

_ID_PREFIXES: dict[Kind, str] = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS: dict[Kind, str] = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": _EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def _item(block: Block, status: str) -> Json:
    item: Json = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    item["content"] = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _about(block: Block, event: str, **fields: object) -> Json:
    place: Json = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    if event.startswith("output_text"):
        place["logprobs"] = []
    return {"type": f"response.{event}", **place, **fields}


def _item_event(block: Block, event: str, status: str) -> Json:
    kind = f"response.output_item.{event}"
    return {"type": kind, "output_index": block.index, "item": _item(block, status)}


class ResponsesReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, model: str, request: EngineRequest, settings: Json) -> None:
        super().__init__(model, request)
        self._settings, self._numbers = settings, itertools.count()
        self._output: list[Json] = []

    def failure(self, error: ApiError) -> bytes:
        # The protocol has the fields at the top, and the `openai` client raises only on `error`.
        body = error.body()
        return self._encoded(body["error"] | body | {"type": "error"})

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

    def _opened(self, block: Block) -> list[Json]:
        events = [_item_event(block, "added", "in_progress")]
        if block.kind != "call":
            events.append(_about(block, "content_part.added", part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> Json:
        return _about(block, f"{_EVENTS[block.kind]}.delta", delta=text)

    def _closed(self, block: Block) -> list[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            events = [_about(block, done, name=block.name, arguments=block.text)]
        else:
            events = [_about(block, done, text=block.text)]
            events.append(_about(block, "content_part.done", part=_part(block)))
        events.append(_item_event(block, "done", "completed"))
        self._output.append(events[-1]["item"])
        return events

    def _end(self) -> list[Json]:
        return [{"type": f"response.{self._status}", "response": self._document()}]
