"""Parses and writes byte sizes as people do: `MB` is decimal, and `MiB` binary."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b", re.IGNORECASE)


def parse_size(value: object) -> object:
    """Parses text such as `92MB` or `1.5 GiB` into bytes. Other types pass through unchanged."""
    if not isinstance(value, str):
        return value
    # Accept a bare number only from a million up: a smaller one was surely meant in some unit.
    if re.fullmatch(r"[1-9]\d{6,17}", value.strip()):
        return int(value)
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 92MB, 1.5GB or 8GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


Size = Annotated[
    int,
    Field(gt=0, strict=True),
    BeforeValidator(parse_size),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["92MB", "8GiB"]}),
]
