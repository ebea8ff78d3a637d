"""Generates the items of tool use: the right call, no call when none fits, and using a result."""

import json
from collections.abc import Callable, Iterator
from itertools import cycle
from random import Random
from typing import NamedTuple

from modelkiln.cases.model import Expect, Json, ToolCall
from modelkiln.tasks.model import Item
from modelkiln.tasks.words import CITIES, NAMES, OPPOSITES, THINGS

_OFFERED, _CALL_TOKENS, _TEXT_TOKENS = 3, 80, 48
# Mistral's templates take only ids of nine letters and digits.
_CALL_ID = "call00001"


class _Tool(NamedTuple):
    name: str
    description: str
    draw: Callable[[Random], Json]
    """Draws the arguments of a call."""
    requests: tuple[str, ...]
    result: str
    """The key of its result, which is a number."""

    def schema(self) -> Json:
        types = {str: "string", int: "integer"}
        properties = {
            key: {"type": types[type(value)], "description": f"The {key}."}
            for key, value in self.draw(Random(0)).items()
        }
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


_TOOLS = (
    _Tool(
        "get_humidity",
        "Get the current humidity in a city.",
        lambda random: {"city": random.choice(CITIES)},
        ("How humid is it in {city} right now?", "Look up the current humidity in {city}."),
        "percent",
    ),
    _Tool(
        "track_parcel",
        "Find out when a parcel will arrive.",
        lambda random: {"code": f"{random.choice('KMPTX')}{random.randint(1000, 9999)}"},
        ("When will parcel {code} arrive?", "Track the parcel with the code {code}."),
        "hours_left",
    ),
    _Tool(
        "count_stock",
        "Count how many of a product are in stock.",
        lambda random: {"product": random.choice(THINGS)},
        ("Check the stock of the product {product}.", "How many of '{product}' are in stock?"),
        "in_stock",
    ),
    _Tool(
        "book_table",
        "Book a restaurant table.",
        lambda random: {"name": random.choice(NAMES), "guests": random.randint(2, 12)},
        ("Book a table for {guests} guests under the name {name}, and tell me its number.",),
        "table_number",
    ),
    _Tool(
        "get_fare",
        "Get the price of a flight.",
        lambda random: dict(zip(("origin", "destination"), random.sample(CITIES, 2), strict=True)),
        (
            "What does a flight from {origin} to {destination} cost?",
            "Get the fare to {destination} from {origin}.",
        ),
        "euros",
    ),
)


def _call(random: Random, tool: _Tool, offered: list[Json]) -> Item:
    arguments = tool.draw(random)
    return Item(
        ability="tools",
        prompt=random.choice(tool.requests).format(**arguments),
        tools=offered,
        max_tokens=_CALL_TOKENS,
        expect=Expect(tool_call=ToolCall(name=tool.name, arguments=arguments)),
    )


def _no_call(random: Random, _: _Tool, offered: list[Json]) -> Item:
    word, opposite = random.choice(OPPOSITES)
    return Item(
        ability="tools",
        prompt=f"What is the opposite of '{word}'? Reply with one word.",
        tools=offered,
        max_tokens=_TEXT_TOKENS,
        expect=Expect(no_tool_call=True, answer=opposite),
        solution=opposite,
    )


def call_message(name: str, arguments: Json) -> Json:
    """Returns the assistant's message that makes this call."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _result(random: Random, tool: _Tool, offered: list[Json]) -> Item:
    arguments, value = tool.draw(random), random.randint(13, 97)
    messages: list[Json] = [
        {"role": "user", "content": random.choice(tool.requests).format(**arguments)},
        call_message(tool.name, arguments),
        {"role": "tool", "tool_call_id": _CALL_ID, "content": json.dumps({tool.result: value})},
    ]
    return Item(
        ability="tools",
        messages=messages,
        tools=offered,
        max_tokens=_TEXT_TOKENS,
        expect=Expect(no_tool_call=True, answer=str(value)),
        solution=str(value),
    )


# Calls come first and most often. A model that cannot call at all still passes the others.
_ROUND = (_call, _call, _call, _call, _no_call, _result)
_ROUNDS_A_TOOLBOX = 3


def tool_items(random: Random) -> Iterator[Item]:
    """Yields items without end. Many in a row offer the same tools, which are then read once."""
    while True:
        toolbox = random.sample(_TOOLS, _OFFERED)
        offered = [tool.schema() for tool in toolbox]
        for make, tool in zip(_ROUND * _ROUNDS_A_TOOLBOX, cycle(toolbox)):
            yield make(random, tool if make is _call else random.choice(toolbox), offered)
