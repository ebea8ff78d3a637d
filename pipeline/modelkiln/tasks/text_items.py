"""Generates the items that are answered in text. Each function yields them without end."""

import json
import re
from collections.abc import Iterator
from itertools import cycle
from random import Random

from modelkiln.cases.model import Expect
from modelkiln.tasks.model import Item
from modelkiln.tasks.words import CITIES, JOBS, LANGUAGES, NAMES, THINGS

_SHORT_TOKENS, _JSON_TOKENS = 32, 64
_FACTS_A_LOG, _TOKENS_A_LINE, _TOKENS_BESIDE_A_LOG = len(NAMES), 15, 192


def _short(ability: str, prompt: str, solution: str, expect: Expect) -> Item:
    return Item(
        ability=ability, prompt=prompt, solution=solution, expect=expect, max_tokens=_SHORT_TOKENS
    )


def json_items(random: Random) -> Iterator[Item]:
    instruction = (
        'Extract "name", "age", "job" and "city" from the text. Reply with one JSON object on one '
        "line, and nothing else.\n\nText: "
    )
    for wording in cycle(
        (
            "{name} is {age} years old and works as a {job} in {city}.",
            "In {city} we met {name}, a {job} who has just turned {age}.",
            "The {job} {name}, aged {age}, has left {other} and now lives in {city}.",
        )
    ):
        city, other = random.sample(CITIES, 2)
        name, age, job = random.choice(NAMES), random.randint(19, 79), random.choice(JOBS)
        record = {"name": name, "age": age, "job": job, "city": city}
        # The prompt names no types, and no letter case.
        allowed = {key: {"enum": [value, str(value).title()]} for key, value in record.items()}
        yield Item(
            ability="json",
            prompt=instruction + wording.format(**record, other=other),
            solution=json.dumps(record),
            expect=Expect(
                json_schema={"type": "object", "properties": allowed, "required": list(record)}
            ),
            max_tokens=_JSON_TOKENS,
        )


def format_items(random: Random) -> Iterator[Item]:
    """Asks for a text in a given form. The reply may say more around it."""
    while True:
        first, second, third = random.sample(THINGS, 3)
        low, high = sorted(random.sample(range(10, 90), 2))
        name, city, day = random.choice(NAMES), random.choice(CITIES), random.randint(13, 28)
        for prompt, solution in (
            (f"Convert the word '{first}' to upper case.", first.upper()),
            (f"Fill the template NAME@CITY with {name} and {city}.", f"{name}@{city}"),
            (f"Write the number {high} with a dollar sign before it.", f"${high}"),
            (f"Join the words {first} and {third} with an underscore.", f"{first}_{third}"),
            (f"Put the word {second} inside square brackets.", f"[{second}]"),
            (f"Convert '{second.upper()} {third.upper()}' to lower case.", f"{second} {third}"),
            (f"Write March {day}, 19{low} as YYYY-MM-DD.", f"19{low}-03-{day}"),
            (f"Replace the spaces with hyphens: {first} {third} {low}", f"{first}-{third}-{low}"),
            (f"Wrap the word {third} in an HTML b tag.", f"<b>{third}</b>"),
            (f"Sort {high}, 95 and {low} from low to high, with commas.", f"{low}, {high}, 95"),
        ):
            asked = f"Reply with the result only. {prompt}"
            yield _short("format", asked, solution, Expect(regex=re.escape(solution)))


def arithmetic_items(random: Random) -> Iterator[Item]:
    for kind in cycle(range(4)):
        small, large = sorted(random.sample(range(11, 50), 2))
        boxes, each = random.randint(3, 9), random.randint(4, 12)
        name, thing = random.choice(NAMES), random.choice(THINGS)
        question, result = (
            (f"What is {large} + {small}?", large + small),
            (f"What is {boxes} times {small}?", boxes * small),
            (f"What is {large + 40} - {small}?", large + 40 - small),
            (f"{name} has {boxes} boxes of {each} {thing}s. How many {thing}s?", boxes * each),
        )[kind]
        prompt = f"{question} Reply with the number only."
        yield _short("arithmetic", prompt, str(result), Expect(number=result))


def recall_items(random: Random, depth: int) -> Iterator[Item]:
    """Asks for facts in the first half of a log, which is read once and fits in `depth`."""
    filler = max(0, (depth - _TOKENS_BESIDE_A_LOG) // _TOKENS_A_LINE - _FACTS_A_LOG)

    def delivery() -> str:
        name, thing, city = map(random.choice, (NAMES, THINGS, CITIES))
        return f"{name} sent {random.randint(2, 9)} {thing}s to the store in {city}."

    while True:
        names = random.sample(NAMES, _FACTS_A_LOG)
        codes = dict(zip(names, random.sample(range(1000, 10000), len(names)), strict=True))
        early = [f"The door code of {name} is {code}." for name, code in codes.items()]
        early += (delivery() for _ in range(filler // 2))
        random.shuffle(early)
        log = "\n".join([*early, *(delivery() for _ in range(filler - filler // 2))])
        for name, code in codes.items():
            prompt = f"{log}\n\nWhat is the door code of {name}? Reply with the number only."
            yield _short("recall", prompt, str(code), Expect(number=code))


def language_items(random: Random) -> Iterator[Item]:
    for language in cycle(LANGUAGES):
        things = random.sample(language.things.split(","), 3)
        colours = random.sample(language.colours.split(","), 3)
        facts = (
            language.fact.format(thing=thing[0].upper() + thing[1:], colour=colour)
            for thing, colour in zip(things, colours, strict=True)
        )
        asked = random.randrange(len(things))
        prompt = "".join(facts) + language.question.format(thing=things[asked])
        right = colours[asked]
        wrong = [colour for colour in colours if colour != right]
        yield _short("languages", prompt, right, Expect(contains=[right], not_contains=wrong))
