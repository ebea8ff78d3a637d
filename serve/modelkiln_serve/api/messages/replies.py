"""Writes a reply in the shape of Anthropic's Messages."""

import json

from modelkiln_serve.api.blocks import Block, BlockReply, Kind
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.reply import Json
from modelkiln_serve.api.wire import named_event

# The type of a block's deltas, and the key of their text.
_DELTAS: dict[Kind, tuple[str, str]] = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class MessagesReply(BlockReply):
    """Writes a reply's blocks as a message's content, or as the events of its stream."""

    id_prefix = "msg_"

    def failure(self, error: ApiError) -> bytes:
        return named_event(error.messages_body())

    def _document(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        content = list(map(_content, self.blocks))
        return head | {"content": content, **self._ending(), "usage": self._usage()}

    def _usage(self) -> Json:
        """Returns the token counts. Unlike in OpenAI's, the input leaves out the cached tokens."""
        prompt, completion, cached = self.usage
        return {
            "input_tokens": prompt - (cached or 0),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached or 0,
            "output_tokens": completion,
        }

    def _ending(self) -> Json:
        delta, stop = self.latest[0], None
        if not self.blocks:
            reason = None
        elif delta.finish_reason == "length":
            reason = "model_context_window_exceeded" if self.fills_context else "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if (stop := delta.stop_string) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _start(self) -> list[Json]:
        return [{"type": "message_start", "message": self._document()}]

    def _opened(self, block: Block) -> list[Json]:
        start = {"type": "content_block_start", "index": block.index}
        return [start | {"content_block": _content(block)}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def _closed(self, block: Block, *, cut: bool) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _end(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [last, {"type": "message_stop"}]
