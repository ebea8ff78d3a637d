"""Defines an item of the built-in tasks, and a model's outcome on it."""

import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

from modelkiln.cases.judging import fault_of
from modelkiln.cases.model import Answer, Case, Json
from modelkiln_serve.model.settings import Task

_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)
# A source that passes less than this share of an ability's items is taken to lack it.
_LEAST_SHARE = 0.3


class Item(Case):
    """A case that tests one ability."""

    ability: str
    solution: str = ""
    """A reply that passes, unless a tool call is expected."""
    skips_reasoning: bool = False
    is_one_line: bool = False
    """Whether only the reply's first line counts, since a base model goes on with other text."""

    @property
    def setting(self) -> object:
        """The tools and text before the request, which many items in a row share as a prefix."""
        return self.tools, str(self.chat[0]["content"]).rpartition("\n\n")[0]

    @property
    def last_request(self) -> str:
        """The user's last paragraph, which tells this item from the others."""
        return str(self.chat[0]["content"]).rpartition("\n\n")[2]

    def request(self, model: str, task: Task) -> Json:
        # With a key, items reuse the start that they have in common, such as the tools.
        body = super().request(model, task) | {"prompt_cache_key": self.ability}
        if self.skips_reasoning:
            opened = [*self.chat, {"role": "assistant", "content": ""}]
            body |= {"messages": opened, "continue_final_message": True}
        return body

    def without_reasoning(self) -> Self:
        """Returns the item with a prompt that leads straight to the answer."""
        return self.model_copy(update={"skips_reasoning": True})

    def outcome(self, answer: Answer) -> "Outcome":
        """Judges an answer. Most models put JSON in a code fence, which is no fault."""
        fenced = _FENCE.search(answer.text) if self.expect.json_schema else None
        text = fenced[1] if fenced else answer.text.strip()
        text = text.partition("\n")[0] if self.is_one_line else text
        judged = answer.model_copy(update={"text": text})
        reply = answer.refusal or answer.in_words(self)
        return Outcome(passed=not fault_of(self, judged), reply=reply)


class Outcome(BaseModel):
    passed: bool
    reply: str


def outcomes(items: list[Item], ask: Callable[[list[Item]], list[Answer]]) -> list[Outcome]:
    """Asks the items, and then again without reasoning those that ran out of tokens in it."""
    pairs = list(zip(items, ask(items), strict=True))
    again = iter(ask([item.without_reasoning() for item, got in pairs if got.ran_out_reasoning]))
    return [item.outcome(next(again) if got.ran_out_reasoning else got) for item, got in pairs]


class Pair(NamedTuple):
    """An item, with the artifact's outcome and the source's."""

    task: str
    prompt: str
    ours: Outcome
    source: Outcome
    needs_call: bool = False

    @property
    def is_lost(self) -> bool:
        return self.source.passed and not self.ours.passed


class AnsweredItem(BaseModel):
    item: Item
    source: Outcome
    tokens: int
    """The context that it needs: its prompt, and its longest reply."""


Writer = Literal["source", "conversion", "scores"]


class SourceTasks(BaseModel):
    """The source's outcomes on the items of each ability that it has."""

    seed: int
    answered: list[AnsweredItem]
    left_out: list[str]
    """The abilities that it lacks."""
    written_by: Writer
    """What answered: the source, or a conversion of 8 bits or more.

    With `scores`, nothing could decode. An item is then kept only if the source's scores
    show that it would write the item's solution, token for token.
    """

    @classmethod
    def of(
        cls, seed: int, abilities: Iterable[str], answered: list[AnsweredItem], written_by: Writer
    ) -> Self:
        """Keeps the items of the abilities that the source has."""

        def lacks(ability: str) -> bool:
            passes = [each.source.passed for each in answered if each.item.ability == ability]
            return not passes or sum(passes) < _LEAST_SHARE * len(passes)

        left_out = list(filter(lacks, abilities))
        kept = [each for each in answered if each.item.ability not in left_out]
        if written_by == "scores":  # It may pass the others too, in other words.
            kept = [each for each in kept if each.source.passed]
        return cls(seed=seed, answered=kept, left_out=left_out, written_by=written_by)
