"""Streams a reply as blocks that open, grow and close, for both Responses and Messages."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from modelkiln_serve.api.reply import Json, StreamableReply, merge, new_call_id
from modelkiln_serve.api.wire import named_event
from modelkiln_serve.chat.reply import ReplyParser
from modelkiln_serve.worker.messages import Delta, EngineRequest

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    kind: Kind
    index: int
    name: str = ""
    text: str = ""
    """The block's text, or a call's arguments as JSON."""
    id: str = field(default_factory=new_call_id)


class BlockReply(StreamableReply):
    """Parses a reply into blocks. A subclass writes its protocol's events for them."""

    def __init__(self, model: str, request: EngineRequest, default_limit: int | None) -> None:
        super().__init__(model, request)
        self._limit = request.max_tokens or default_limit
        self.blocks: list[Block] = []
        self._parser, self._started = ReplyParser(request.expected), False

    @property
    def fills_context(self) -> bool:
        """Tells whether the context, and not the token limit, cut the reply short."""
        delta = self.latest[0]
        at_limit = self._limit is not None and delta.completion_tokens >= self._limit
        return delta.finish_reason == "length" and not at_limit

    def whole(self, deltas: list[Delta]) -> Json:
        self._events(deltas)
        return self._document()

    def stream(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(self._encoded, self._events(deltas)))

    def _encoded(self, event: Json) -> bytes:
        return named_event(event)

    def _events(self, deltas: list[Delta]) -> list[Json]:
        events, self._started = [] if self._started else self._start(), True
        for delta in merge(deltas):
            reasoning, content, calls = self._parser.feed(delta.text, last=self.finished)
            events += self._add("reasoning", reasoning) if reasoning else []
            events += self._add("text", content) if content else []
            for call in calls:
                events += self._add("call", call.arguments, call.name)
        return events + self._last_events() if self.finished else events

    def _last_events(self) -> list[Json]:
        """Closes the last block and the reply. An empty reply gets one empty text block."""
        events = [] if self.blocks else self._add("text", "")
        # A call is given out only when it is whole.
        cut = self.latest[0].finish_reason == "length" and self.blocks[-1].kind != "call"
        return events + self._closed(self.blocks[-1], cut=cut) + self._end()

    def _add(self, kind: Kind, text: str, name: str = "") -> list[Json]:
        """Appends text to the last block, or opens a new one, and returns the events for that."""
        events = []
        if kind == "call" or not self.blocks or self.blocks[-1].kind != kind:
            events += self._closed(self.blocks[-1], cut=False) if self.blocks else []
            self.blocks.append(Block(kind, len(self.blocks), name))
            events += self._opened(self.blocks[-1])
        self.blocks[-1].text += text
        return events + self._grown(self.blocks[-1], text)

    @abstractmethod
    def _document(self) -> Json: ...

    @abstractmethod
    def _start(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block, *, cut: bool) -> list[Json]: ...

    @abstractmethod
    def _end(self) -> list[Json]: ...
