"""Draws a set of items from a seed."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from random import Random
from typing import NamedTuple

from modelkiln.tasks import text_items
from modelkiln.tasks.model import Item
from modelkiln.tasks.tool_items import tool_items
from modelkiln_serve.model.settings import Task

ABILITIES = ("tools", "json", "format", "arithmetic", "recall", "languages")
USUAL_DEPTH = 1536
# An ability needs 7 items that the source passes before its loss can be told from chance.
_PER_TASK = 10
# Only two thirds of these are calls.
_TOOL_ITEMS_SHARE = 1.8


class Selection(NamedTuple):
    """The seed, depth, number and abilities of the items to draw. The defaults are the gate's."""

    seed: int = 0
    depth: int = USUAL_DEPTH
    """The context that an item of `recall` must fit in. It takes about three quarters of that."""
    per_task: int = _PER_TASK
    abilities: Collection[str] = ABILITIES


def generate(selection: Selection, task: Task) -> list[Item]:
    """Returns the items, ability after ability. A larger set begins with a smaller one's items."""
    generators: dict[str, Callable[[Random], Iterator[Item]]] = {
        "tools": tool_items,
        "json": text_items.json_items,
        "format": text_items.format_items,
        "arithmetic": text_items.arithmetic_items,
        "recall": partial(text_items.recall_items, depth=selection.depth),
        "languages": text_items.language_items,
    }
    items: list[Item] = []
    for ability in filter(selection.abilities.__contains__, ABILITIES):
        count = selection.per_task * (_TOOL_ITEMS_SHARE if ability == "tools" else 1)
        items += islice(generators[ability](Random(f"{ability} {selection.seed}")), round(count))
    if task == "completion":
        return [_as_plain_prompt(item) for item in items if not item.tools]
    # Reasoning would take hundreds of tokens for each item. Templates know one of these switches.
    brief = {"enable_thinking": False, "thinking": False, "reasoning_effort": "low"}
    return [item.model_copy(update={"chat_template_kwargs": brief}) for item in items]


def _as_plain_prompt(item: Item) -> Item:
    """Rewrites an item for a model without a chat template, which answers on one line."""
    return item.model_copy(update={"prompt": f"{item.prompt}\nAnswer:", "is_one_line": True})
