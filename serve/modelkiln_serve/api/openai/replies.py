"""Writes an engine's deltas in OpenAI's shapes: as the chunks of a stream, or as one document."""

from abc import abstractmethod
from collections import defaultdict

from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.reply import Json, StreamableReply, merge, new_call_id
from modelkiln_serve.api.wire import END_OF_STREAM, stream_event
from modelkiln_serve.chat.reply import Call, ReplyParser
from modelkiln_serve.worker.messages import Delta, EngineRequest, Logprob

# JSON has no infinity; OpenAI writes this for a token that is all but impossible.
_LOWEST_LOGPROB = -9999.0


class _ChoicesReply(StreamableReply):
    """What chat and text completions share: a list of choices, and the usage."""

    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: EngineRequest, *, include_usage: bool) -> None:
        super().__init__(model, request)
        self._include_usage = include_usage

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._whole_choice(delta) for delta in merge(deltas)]
        return self._head(self.whole_object) | {"choices": choices, "usage": self._usage()}

    def stream(self, deltas: list[Delta]) -> bytes:
        return b"".join(map(stream_event, self.chunks(deltas))) + END_OF_STREAM * self.finished

    def failure(self, error: ApiError) -> bytes:
        return stream_event(error.body())

    def chunks(self, deltas: list[Delta]) -> list[Json]:
        head = self._head(self.chunk_object) | {"usage": None}
        chunks: list[Json] = [
            {**head, "choices": [choice]}
            for delta in merge(deltas)
            for choice in self._chunk_choices(delta)
        ]
        if self.finished:
            if self._include_usage:
                chunks.append({**head, "choices": []})
            # Otherwise usage goes on the last chunk, as one without choices breaks some clients.
            chunks[-1]["usage"] = self._usage()
        return chunks

    def _head(self, kind: str) -> Json:
        head = {"id": self.id, "created": self.created, "model": self.model}
        return head | {"system_fingerprint": self.fingerprint, "object": kind}

    def _usage(self) -> Json:
        prompt, completion, cached = self.usage
        usage: Json = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        if cached is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, delta: Delta) -> list[Json]: ...


class CompletionReply(_ChoicesReply):
    """Writes a text completion, whose text is not parsed."""

    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_choice(self, delta: Delta) -> Json:
        logprobs = None
        if self.request.sampling.logprobs is not None:
            logprobs = {
                "tokens": [_text(entry.piece) for entry in delta.logprobs],
                "token_logprobs": [_finite(entry.logprob) for entry in delta.logprobs],
                "top_logprobs": [_by_text(entry) for entry in delta.logprobs],
                "text_offset": [entry.offset for entry in delta.logprobs],
            }
        return {
            "index": delta.choice,
            "text": delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        has_news = delta.text or delta.logprobs or delta.finish_reason
        return [self._whole_choice(delta)] if has_news else []


class ChatReply(_ChoicesReply):
    """Writes a chat completion, with a parser for each choice's reasoning and tool calls."""

    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, request: EngineRequest, *, include_usage: bool) -> None:
        super().__init__(model, request, include_usage=include_usage)
        self._parsers: dict[int, ReplyParser] = defaultdict(lambda: ReplyParser(request.expected))

    def _whole_choice(self, delta: Delta) -> Json:
        reasoning, content, calls = self._parsers[delta.choice].feed(delta.text, last=True)
        message: Json = {"role": "assistant", "content": content or (None if calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
        return {
            "index": delta.choice,
            "message": message,
            "logprobs": self._logprobs(delta),
            "finish_reason": self._finish_reason(delta),
        }

    def _chunk_choices(self, delta: Delta) -> list[Json]:
        blank = {"index": delta.choice, "delta": {}, "logprobs": None, "finish_reason": None}
        choices = []
        if delta.choice not in self._parsers:
            choices.append(blank | {"delta": {"role": "assistant", "content": ""}})
        parser = self._parsers[delta.choice]
        reasoning, content, calls = parser.feed(delta.text, last=delta.finish_reason is not None)
        numbered = enumerate(calls, parser.call_count - len(calls))
        tool_calls = [{"index": index, **_tool_call(call)} for index, call in numbered]
        fields = {"reasoning_content": reasoning, "content": content, "tool_calls": tool_calls}
        news = {key: value for key, value in fields.items() if value}
        if news or delta.logprobs:
            choices.append(blank | {"delta": news, "logprobs": self._logprobs(delta)})
        if delta.finish_reason:
            choices.append(blank | {"finish_reason": self._finish_reason(delta)})
        return choices

    def _finish_reason(self, delta: Delta) -> str | None:
        called = self._parsers[delta.choice].call_count
        return "tool_calls" if called and delta.finish_reason == "stop" else delta.finish_reason

    def _logprobs(self, delta: Delta) -> Json | None:
        if self.request.sampling.logprobs is None:
            return None
        content = [
            _scored(entry.piece, entry.logprob)
            | {"top_logprobs": [_scored(*other) for other in entry.alternatives]}
            for entry in delta.logprobs
        ]
        return {"content": content}


def _tool_call(call: Call) -> Json:
    return {"id": new_call_id(), "type": "function", "function": call._asdict()}


def _scored(piece: bytes, logprob: float | None) -> Json:
    return {"token": _text(piece), "logprob": _finite(logprob), "bytes": list(piece)}


def _by_text(entry: Logprob) -> dict[str, float | None] | None:
    """Maps a token's text and those of its alternatives to their log-probabilities."""
    if entry.logprob is None:
        return None
    # Two tokens can have one text. The likelier keeps it, so that the maximum stays true.
    by_text: dict[str, float | None] = {}
    for piece, logprob in (*entry.alternatives, (entry.piece, entry.logprob)):
        by_text.setdefault(_text(piece), _finite(logprob))
    return by_text


def _text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
