"""Checks model and variant names. They become folders and config keys, so few signs are allowed."""

import re
from typing import Annotated

from pydantic import AfterValidator

_PART = re.compile(r"\w(?:[\w.+-]{0,94}[\w+-])?")
_RULE = "use up to 96 letters, digits, '_', '-', '+' and '.', starting with a letter or digit"
# A name's first part is a folder beside these files.
_RESERVED = ("config.json", "llama-server.ini")


def _is_part(text: str) -> bool:
    return bool(_PART.fullmatch(text)) and ".." not in text and len(text.encode()) <= 160


def check_name(name: str) -> str:
    parts = name.split("/")
    if len(parts) > 2 or not all(map(_is_part, parts)) or parts[0].lower() in _RESERVED:
        raise ValueError(f"{name!r} is not a valid name (`model` or `org/model`); {_RULE}")
    return name


def check_variant(variant: str) -> str:
    if not _is_part(variant):
        raise ValueError(f"{variant!r} is not a valid variant; {_RULE}")
    return variant


def name_from(text: str) -> str:
    """Turns a file's or folder's name into the nearest valid model name."""
    name = re.sub(r"\.{2,}", ".", re.sub(r"[^\w.+-]+", "-", text))
    name = name.encode()[:96].decode(errors="ignore").strip(".-+")
    return name if name and name.lower() not in _RESERVED else "model"


Name = Annotated[str, AfterValidator(check_name)]
Variant = Annotated[str, AfterValidator(check_variant)]
