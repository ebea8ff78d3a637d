"""Recognises the keys and column headings of a cases file, however they are spelled."""

import re

JSON_KEYS = frozenset({"tools", "json_schema", "arguments", "chat_template_kwargs"})
"""The keys whose values are JSON, with their own keys and types. Other values are text."""

_ALIASES = {
    "query": "prompt",
    "question": "prompt",
    "expected_answer": "answer",
    "id": "name",
    "image": "images",
    "document": "documents",
    "system_prompt": "system",
    "must_contain": "contains",
    "must_not_contain": "not_contains",
}
_REMARK = re.compile(r"notes?([\W_].*)?|remarks?|comments?|description|tags|category")


def clean_key(key: str) -> str:
    return re.sub(r"[\s_-]+", "_", key.strip().lower())


def case_key(key: str) -> str:
    """Returns the canonical name for a key or a column heading."""
    return _ALIASES.get(clean_key(key), clean_key(key))


def is_remark(key: str) -> bool:
    """Tells whether the key holds the user's own notes, which no gate reads."""
    return bool(_REMARK.fullmatch(key))
