"""Guesses a reply's next tokens from its own request, with no draft model.

A guess is what a grammar forces, or else what followed the reply's last tokens where they stood
before: in the client's prediction, the prompt or the reply (prompt lookup; Saxena 2023).
"""

import sys
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

MAX_DRAFT = 31
"""Drafted tokens in one step, over all sequences."""

# Tokens are kept as the characters of a string, which Python searches at C speed.
_GAP = chr(sys.maxunicode)
_LONGEST_SEARCH = 12
# An edit takes its copy up again within so many tokens of where it left it.
_EDIT_REACH = 24
_COPYING = 4

# Guesses are of one kind if their matches are about as long. These lengths start a kind.
_MATCH_LENGTHS = (2, 3, 4, 6, 10, 20)
_PRIORS: dict[object, float] = {
    **dict(enumerate((0.15, 0.3, 0.45, 0.6, 0.75, 0.88, 0.95))),
    "resumed": 0.7,
    "forced": 0.97,
}
_PRIOR_WEIGHT, _MEMORY = 5, 48
_HOPELESS = 0.05


class Grammar(Protocol):
    def forced(self) -> list[int]: ...
    def allowed_start(self, tokens: list[int]) -> list[int]: ...


class Guess(NamedTuple):
    token: int
    kind: object
    chance: float
    """That this guess and all before it are right."""


def _as_text(tokens: Iterable[int]) -> str:
    """Writes tokens as a string to search in. An image's are negative, and are never guessed."""
    return "".join(chr(token) if token >= 0 else _GAP for token in tokens)


class Drafter:
    """Guesses one sequence's next tokens, and learns from every guess, checked or not."""

    def __init__(self, prompt: list[int], prediction: Sequence[int], stops: frozenset[int]) -> None:
        self._text = _as_text(prediction) + _GAP + _as_text(prompt)
        self._ends = {ord(_GAP), *stops}
        self._cursor = 0 if prediction else None
        """Where the token stands that the reply is expected to copy next."""
        self._matched = _COPYING if prediction else 0
        self._left_at: int | None = None
        """Where the last long copy broke off."""
        self._resumed = False
        self._rates = {kind: (prior, _PRIOR_WEIGHT) for kind, prior in _PRIORS.items()}
        self._unchecked: deque[Guess] = deque()

    def guess(self, limit: int, grammar: Grammar | None) -> list[Guess]:
        kinds: Iterable[object]
        if tokens := grammar.forced() if grammar else []:
            kinds = ["forced"] * len(tokens)
        elif self._cursor is not None:
            tokens = list(map(ord, self._text[self._cursor : self._cursor + MAX_DRAFT]))
            kinds = map(self._kind, range(self._matched, self._matched + len(tokens)))
        else:
            kinds = ()
        guesses, chance = [], 1.0
        for token, kind in zip(tokens[:limit], kinds, strict=False):
            if token in self._ends or chance < _HOPELESS:
                break
            chance *= self._rates[kind][0]
            guesses.append(Guess(token, kind, chance))
        if grammar and guesses:
            del guesses[len(grammar.allowed_start([guess.token for guess in guesses])) :]
        self._unchecked = deque(guesses)
        return guesses

    def add(self, token: int) -> None:
        """Takes the reply's next token."""
        if self._unchecked:
            self._learn(self._unchecked.popleft(), token)
        self._text += chr(token)
        if self._cursor is not None and self._text[self._cursor] == self._text[-1]:
            self._cursor, self._matched = self._cursor + 1, self._matched + 1
        else:
            if self._matched >= _COPYING:
                self._left_at = self._cursor
            self._search()

    def _kind(self, matched: int) -> object:
        return (
            "resumed" if self._resumed and matched < _COPYING else bisect(_MATCH_LENGTHS, matched)
        )

    def _learn(self, guess: Guess, token: int) -> None:
        rate, weight = self._rates[guess.kind]
        weight = min(weight + 1, _MEMORY)
        self._rates[guess.kind] = rate + ((guess.token == token) - rate) / weight, weight
        if guess.token != token:
            self._unchecked.clear()

    def _search(self) -> None:
        """Moves to the latest place that has the reply's longest end, or back into an edit."""
        text, left_at = self._text, self._left_at
        self._cursor, self._matched, self._resumed = None, 0, False
        for length in range(1, _LONGEST_SEARCH + 1):
            end = text[-length:]
            if (found := text.rfind(end, 0, -1)) < 0:
                return
            near = -1
            if left_at is not None:
                reach = min(left_at + _EDIT_REACH, len(text) - 1)
                near = text.find(end, max(0, left_at - length + 1), reach)
            if near >= 0:
                self._cursor, self._matched, self._resumed = near + length, length, True
            elif not self._resumed or length >= self._matched + _COPYING:
                self._cursor, self._matched, self._resumed = found + length, length, False
