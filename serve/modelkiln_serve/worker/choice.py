"""One reply in the making: its limits, its text, and why it ended."""

from typing import Literal

from modelkiln_serve.engines.base import Engine, Sampling, Token
from modelkiln_serve.worker.messages import Delta, EngineRequest, Logprob
from modelkiln_serve.worker.text import ReplyText


class Choice:
    def __init__(
        self,
        engine: Engine,
        request_id: int,
        request: EngineRequest,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int,
    ) -> None:
        self.request_id, self.request, self.index = request_id, request, index
        self.prompt, self.sampling, self.max_tokens = prompt, sampling, max_tokens
        self.generated = 0
        self.cached_tokens: int | None = None
        self.finish_reason: Literal["stop", "length"] | None = None
        self._tokenizer = engine.tokenizer
        self._stop_ids = frozenset() if sampling.ignore_eos else engine.stop_ids
        self._text = ReplyText(request.stop)
        self._logprobs: list[Logprob] = []
        self._echo = self._tokenizer.decode(prompt) if request.echo else ""

    def add(self, token: Token) -> None:
        self.generated += 1
        if token.id in self._stop_ids:
            self.finish_reason = "stop"
            return
        piece = self._tokenizer.piece(token.id)
        if self.sampling.logprobs is not None:
            others = [(self._tokenizer.piece(one), value) for one, value in token.alternatives]
            self._logprobs.append(Logprob(piece, token.logprob, others, self._text.length))
        if self.generated == 1 and self.request.chat and self._tokenizer.adds_leading_space:
            piece = piece.removeprefix(b" ")
        if not self._tokenizer.is_special(token.id) or self._is_wanted_marker(piece):
            self._text.add(piece)
        if self._text.stopped:
            self.finish_reason = "stop"
        elif self.generated >= self.max_tokens:
            self.finish_reason = "length"

    def take_delta(self) -> Delta:
        last = self.finish_reason is not None
        text, self._echo = self._echo + self._text.take(last=last), ""
        # A token's log-probability goes out with its text, so that a stop string leaks in neither.
        count = len(self._logprobs)
        if self._text.stopped or not last:
            count = sum(entry.offset < self._text.sent_length for entry in self._logprobs)
        logprobs, self._logprobs = self._logprobs[:count], self._logprobs[count:]
        return Delta(
            self.request_id,
            self.index,
            text,
            logprobs,
            len(self.prompt),
            self.cached_tokens,
            self.generated,
            self.finish_reason,
        )

    def _is_wanted_marker(self, piece: bytes) -> bool:
        text = piece.decode(errors="replace")
        return text in self.request.markers or text in self.request.stop
