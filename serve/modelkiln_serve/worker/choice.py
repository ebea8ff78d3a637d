"""Turns the tokens of one reply into text, and decides when and why it ends."""

from dataclasses import replace
from typing import Literal

from modelkiln_serve.chat.forced import AnswerPrefixes
from modelkiln_serve.engines.base import Engine, Sampling, Token
from modelkiln_serve.worker.free_call import FreeCall
from modelkiln_serve.worker.messages import Delta, EngineRequest, Logprob
from modelkiln_serve.worker.opening import Opening
from modelkiln_serve.worker.text import ReplyText


class Choice:
    """One of a request's `n` replies to a prompt, from the queue until its last token."""

    def __init__(
        self,
        engine: Engine,
        request_id: int,
        request: EngineRequest,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int,
        context: int,
    ) -> None:
        self.request_id, self.request, self.index = request_id, request, index
        self.prompt, self._prompt_tokens = prompt, len(prompt)
        self.sampling = self._answer_sampling = sampling
        self.generated = 0
        self.cached_tokens: int | None = None
        self.finish_reason: Literal["stop", "length"] | None = None
        self.started = False
        self.starts_again = False
        """Whether the engine must restart it, from the new `prompt` and `sampling`."""
        self._engine, self._tokenizer, self._context = engine, engine.tokenizer, context
        self._max_tokens = min(max_tokens, context - len(prompt))
        self._stop_ids = frozenset() if sampling.ignore_eos else engine.stop_ids
        self._logprobs: list[Logprob] = []
        self.echo = ""
        self._prompt_logprobs: list[Logprob] = []
        self._echoed_length = 0
        self._opening: Opening | None = None
        if request.prefixes and request.prefixes.unconstrained and sampling.json_schema is not None:
            self._opening = FreeCall(
                request.prefixes.unconstrained, request.expected, sampling.json_schema
            )
        elif request.prefixes or (request.stop and request.expected.markers):
            self._opening = Opening(request.expected, awaits_schema=bool(request.prefixes))
        if request.prefixes:
            self.sampling = replace(sampling, json_schema=None, grammar=None)
        self._text = ReplyText(() if self._opening else request.stop)

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.generated

    def score_prompt(self, scores: list[Token]) -> None:
        """Records the prompt's log-probabilities. Nothing predicts the first token's."""
        text, first = ReplyText(), self._tokenizer.piece(self.prompt[0])
        self._prompt_logprobs = [Logprob(first, None, [], 0)]
        # SentencePiece gives the first word a space that the text does not have.
        text.add(first if self.echo.startswith(" ") else first.removeprefix(b" "))
        for token in scores:
            self._prompt_logprobs.append(entry := self._logprob(token, text.length))
            text.add(entry.piece)
        self._echoed_length = len(self.echo)

    def add(self, token: Token) -> None:
        """Adds a generated token, and sets `finish_reason` if the reply ends with it."""
        if self._max_tokens == 0:  # Only the prompt was asked for.
            self.started, self.finish_reason = True, "length"
            return
        self.generated, self.started, self.starts_again = self.generated + 1, True, False
        if not (ended := token.id in self._stop_ids):
            self._write(token)
        elif self.sampling.scores_prompt:
            # Clients take the last entry for the reply's, and all before it for the prompt's.
            self._logprobs.append(self._logprob(token, self._text.length))
        if self._opening:
            ended = self._act_on_opening(self._opening, ended)
        if ended or self._text.stopped:
            self.finish_reason = "stop"
        elif self.tokens_left <= 0:
            self.finish_reason = "length"

    def take_delta(self) -> Delta:
        """Returns the text and log-probabilities that became safe to send since the last call."""
        last = self.finish_reason is not None
        up_to = self._opening.committed_length if self._opening and not last else None
        text, self.echo = self.echo + self._text.take(last=last, up_to=up_to), ""
        # A token's log-probability goes out with its text, so that a stop string leaks in neither.
        count = len(self._logprobs)
        if self._text.stopped or not last:
            count = sum(entry.offset < self._text.sent_length for entry in self._logprobs)
        logprobs, self._logprobs = self._logprobs[:count], self._logprobs[count:]
        if shift := self._echoed_length:
            logprobs = [entry._replace(offset=entry.offset + shift) for entry in logprobs]
        logprobs, self._prompt_logprobs = self._prompt_logprobs + logprobs, []
        counts = (self._prompt_tokens, self.cached_tokens, self.generated)
        ending = (self.finish_reason, self._text.stopped)
        return Delta(self.request_id, self.index, text, logprobs, *counts, *ending)

    def _logprob(self, token: Token, offset: int) -> Logprob:
        piece = self._tokenizer.piece
        others = [(piece(one), value) for one, value in token.alternatives]
        return Logprob(piece(token.id), token.logprob, others, offset)

    def _write(self, token: Token) -> None:
        piece, text = self._tokenizer.piece(token.id), ""
        if self.sampling.logprobs is not None:
            self._logprobs.append(self._logprob(token, self._text.length))
        starts_turn = self.generated == 1 and self.request.chat and not self.request.continues
        if starts_turn and self._tokenizer.adds_leading_space:
            piece = piece.removeprefix(b" ")
        if not self._tokenizer.is_special(token.id) or self._is_wanted_marker(piece):
            text = self._text.add(piece)
        if self._opening:
            self._opening.add(token.id, text)

    def _is_wanted_marker(self, piece: bytes) -> bool:
        """Tells whether a special token must stay in the text, as a marker or a stop string."""
        text = piece.decode(errors="replace")
        return text in (self._opening or self.request).expected.markers or text in self.request.stop

    def _act_on_opening(self, opening: Opening, ended: bool) -> bool:
        """Acts on what the opening has parsed so far, and returns whether the reply is over.

        It accepts the model's own forced call, restarts the reply under its schema, or turns the
        stop strings on once the answer has begun.
        """
        if ended:
            opening.end()
        elif self.tokens_left <= 0:
            opening.reach_token_limit()
        if opening.accepted_calls:
            self._text.cut(opening.committed_length)
            self._text.add(opening.accepted_calls.encode())
            return True
        if (prefixes := self.request.prefixes) and (
            opening.schema_is_due or (ended and opening.awaits_schema)
        ):
            self._answer_under_schema(opening, prefixes)
            return False
        if opening.answer_start is not None and not opening.awaits_schema:
            self._text.stop_at(self.request.stop, opening.answer_start)
            self._opening = None
        return ended

    def _answer_under_schema(self, opening: Opening, prefixes: AnswerPrefixes) -> None:
        """Prepares a restart under the schema, from the prompt and the reasoning so far.

        Whatever the model has written of an unconstrained answer is discarded.
        """
        (ids, rest), length, closing = (
            opening.reasoning(),
            opening.committed_length,
            opening.missing_closing,
        )
        self._text.cut(length)
        self._text.add(closing.encode())
        self._text.stop_at(self.request.stop, self._text.length)
        self._logprobs = [entry for entry in self._logprobs if entry.offset < length]
        prefix = (
            rest + closing + (prefixes.after_reasoning if length or closing else prefixes.plain)
        )
        written = self._tokenizer.encode(prefix, add_special=False) if prefix else []
        # SentencePiece takes the prefix for the start of a text.
        if written and self._tokenizer.piece(written[0]) == b" " and not prefix.startswith(" "):
            del written[0]
        self.prompt = self._engine.continued(self.prompt, ids + written)
        self.generated = len(ids)
        self._max_tokens = min(self._max_tokens, len(ids) + self._context - len(self.prompt))
        self.sampling, self._opening, self.starts_again = self._answer_sampling, None, True
