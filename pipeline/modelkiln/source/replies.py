"""Holds greedy replies to the built-in questions, and tells whether one loops."""

import json
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from modelkiln_serve.chat.reasoning import THINK_END, THINK_START

FEWEST_TOKENS = 32
"""The least room for a reply that shows whether a model ends it."""
_QUESTIONS = Path(__file__).with_name("questions.jsonl")
_PHRASE_CHARACTERS, _FEWEST_CHARACTERS, _MOST_REPEATED = 20, 120, 0.25


class Question(BaseModel):
    language: str
    text: str

    @property
    def as_plain_prompt(self) -> str:
        """The question as a prompt for a model without a chat template."""
        return f"Question: {self.text}\nAnswer:"


class RenderedPrompt(NamedTuple):
    text: str
    ids: list[int]


class WholeReply(BaseModel):
    text: str
    """The whole text, with any reasoning."""
    answer: str
    ended: bool

    @classmethod
    def to(cls, prompt: RenderedPrompt, text: str, ended: bool) -> Self:
        """Splits a reply's answer from its reasoning, which the prompt may have opened."""
        reasons = prompt.text.rstrip().endswith(THINK_START)
        reasons |= text.lstrip().startswith(THINK_START)
        return cls(text=text, answer=text.partition(THINK_END)[2] if reasons else text, ended=ended)

    @property
    def is_still_reasoning(self) -> bool:
        return not self.ended and not self.answer.strip() and bool(self.text.strip())


class SourceReplies(BaseModel):
    questions: list[Question]
    replies: list[WholeReply]
    max_tokens: int
    longest_prompt: int
    written_by: Literal["source", "conversion", "artifact"] = "source"
    """Which model wrote them.

    For a large source, that is a conversion of it, or the artifact for as long as the source
    agrees with it.
    """


def built_in_questions() -> list[Question]:
    """Reads the built-in questions, which are model-written.

    Most have short answers, after which a damaged model fails to stop.
    """
    return [Question(**json.loads(line)) for line in _QUESTIONS.read_bytes().splitlines()]


def loops(text: str) -> bool:
    """Tells whether a text loops: over a quarter of its 20-character substrings are repeats.

    It counts characters because not every script has words to count.
    """
    starts = range(len(text) - _PHRASE_CHARACTERS + 1)
    distinct = {text[start : start + _PHRASE_CHARACTERS] for start in starts}
    return len(text) >= _FEWEST_CHARACTERS and len(distinct) < (1 - _MOST_REPEATED) * len(starts)
