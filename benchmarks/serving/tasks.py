"""Kinds of work, from the most predictable to the least. Each call gives a fresh request."""

import ast
import random
import re
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.serving.load import fresh_chat

Request = dict[str, Any]
MODULES = (
    *("calendar", "difflib", "fractions", "ftplib", "heapq", "netrc", "posixpath", "shlex"),
    *("shutil", "statistics", "wave"),
)
_QUESTIONS = (Path(__file__).parents[1] / "questions.txt").read_text().splitlines()
_FACTS = {
    "name": ["Ana Ruiz", "Tom Becker", "Mei Tanaka", "Omar Haddad", "Lena Novak"],
    "city": ["Lisbon", "Nairobi", "Osaka", "Calgary", "Tallinn"],
    "product": ["desk lamp", "garden hose", "rain jacket", "coffee grinder", "wall clock"],
    "colour": ["black", "white", "green", "orange"],
    "payment": ["credit card", "bank transfer", "gift voucher"],
}
_ORDER = {
    "customer_name": {"type": "string"},
    "shipping_city": {"type": "string"},
    "product": {"type": "string"},
    "colour": {"enum": _FACTS["colour"]},
    "quantity": {"type": "integer"},
    "payment_method": {"enum": _FACTS["payment"]},
    "express_delivery": {"type": "boolean"},
}


def _ask(text: str, max_tokens: int, **settings: Any) -> Request:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **settings}


@cache
def library_functions() -> list[tuple[str, str]]:
    """Functions of Python's own library, each with its first argument."""
    found = []
    for module in MODULES:
        text = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text()
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef) and node.args.args:
                code = ast.get_source_segment(text, node) or ""
                if 350 < len(code) < 800:
                    found.append((code, node.args.args[0].arg))
    return found


def edit(source: random.Random) -> Request:
    code, argument = source.choice(library_functions())
    name = source.choice(["value", "item", "given", "subject"])
    order = f"Rename `{argument}` to `{name}` in this function. Reply with only the whole function."
    return _ask(f"{order}\n\n```python\n{code}\n```", 320)


def json(source: random.Random) -> Request:
    facts = {key: source.choice(values) for key, values in _FACTS.items()}
    text = (
        "{name} from {city} ordered {count} of the {colour} {product}, paid by {payment}, and "
        "asked for {speed} delivery."
    ).format(**facts, count=source.randint(2, 40), speed=source.choice(["express", "normal"]))
    schema = {"type": "object", "properties": _ORDER, "required": list(_ORDER)}
    named = {"name": "order", "schema": schema | {"additionalProperties": False}}
    format = {"type": "json_schema", "json_schema": named}
    return _ask(f"{text}\n\nGive this order as JSON.", 200, response_format=format)


@cache
def _documents() -> list[str]:
    """Paragraphs of Python's language reference."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return sorted({one for one in paragraphs if 450 < len(one) < 800 and "|" not in one})


def quote(source: random.Random) -> Request:
    document = source.choice(_documents())
    word = source.choice(re.findall(r"[a-z]{8,}", document))
    return _ask(f'{document}\n\nWhat does this text say about "{word}"? Quote it.', 128)


def chat(source: random.Random) -> Request:
    return _ask(f"{source.choice(_QUESTIONS)} Explain it in detail.", 96)


def story(source: random.Random) -> Request:
    """Sampled as llama-server does by default, since a small model's greedy stories loop."""
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    return {"messages": fresh_chat(source), "max_tokens": 64} | sampling


TASKS: dict[str, Callable[[random.Random], Request]] = {
    task.__name__: task for task in (edit, json, quote, chat, story)
}
