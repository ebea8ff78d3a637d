"""Requests that are small enough to be accepted, and cost the server much to handle or refuse."""

import json
from collections.abc import Callable
from typing import Any

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
Json = dict[str, Any]


def body(**fields: Any) -> bytes:
    return json.dumps({"model": "bench", "max_tokens": 8} | fields, separators=(",", ":")).encode()


def say(content: Any, **fields: Any) -> tuple[str, bytes]:
    return CHAT, body(messages=[{"role": "user", "content": content}], **fields)


def with_schema(schema: Json) -> tuple[str, bytes]:
    return say("Hi", response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def _fields(kinds: list[Json], required: bool = True) -> tuple[str, bytes]:
    fields = {f"field_{index}": kind for index, kind in enumerate(kinds)}
    names = list(fields) if required else []
    return with_schema({"type": "object", "properties": fields, "required": names})


def _strings(*lengths: int) -> tuple[str, bytes]:
    return _fields([{"type": "string", "maxLength": length} for length in lengths])


def _chain(length: int) -> tuple[str, bytes]:
    links = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return with_schema({"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"const": 1}}})


COSTLY: dict[str, Callable[[], tuple[str, bytes]]] = {
    "Four strings with `maxLength` 80, 50, 500 and 30": lambda: _strings(80, 50, 500, 30),
    "80 such strings": lambda: _strings(*[81, 51, 200, 31] * 20),
    "80 strings of different lengths": lambda: _strings(*range(100, 180)),
    "390 optional properties": lambda: _fields([{"type": "integer"}] * 390, required=False),
    "600 optional properties": lambda: _fields([{"type": "integer"}] * 600, required=False),
    "A schema that is a reference to itself": lambda: with_schema({"$ref": "#"}),
    "A chain of 2,500 references": lambda: _chain(2500),
    "An array of a million items": lambda: with_schema({"type": "array", "minItems": 10**6}),
    "700,000 `logit_bias` keys": lambda: say("Hi", logit_bias=dict.fromkeys(range(700_000), 1)),
    "2.7 million empty prompts": lambda: (COMPLETIONS, body(prompt=[""] * 2_700_000)),
    "A million token ids": lambda: (COMPLETIONS, body(prompt=[1000] * 10**6)),
    "300,000 text parts": lambda: say([{"type": "text", "text": ""}] * 300_000),
    "49,000 text parts": lambda: say([{"type": "text", "text": "a"}] * 49_000),
    "66,000 special tokens": lambda: say("<|im_end|>" * 66_000),
    "8 MB of text": lambda: say("a b " * 2_000_000 + "🦙"),
}
