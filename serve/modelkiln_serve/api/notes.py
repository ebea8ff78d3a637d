"""Writes the notes that replace, in a prompt, content that the model cannot be shown.

An agent sends its whole history with each turn, so refusing a part of it would end the chat.
"""

import json
from typing import Any

LONGEST_DETAILS = 2000
# Bytes, ciphertext and bookkeeping, which tell a model nothing.
_OPAQUE = frozenset(
    {"id", "call_id", "tool_use_id", "file_id", "cache_control", "caller", "signature"}
    | {"data", "file_data", "encrypted_content", "encrypted_index", "encrypted_stdout"}
    | {"fingerprint", "prompt_cache_breakpoint"}
)


def readable(value: Any) -> Any:
    """Returns a JSON value without the keys and data URLs that only a machine can read."""
    if isinstance(value, list):
        return list(map(readable, value))
    if isinstance(value, dict):
        kept = (key for key in value if key not in _OPAQUE and value[key] is not None)
        return {key: readable(value[key]) for key in kept}
    return "(left out)" if isinstance(value, str) and value.startswith("data:") else value


def note_for(part: dict[str, Any]) -> str:
    """Names a block or an item by its type, and gives the start of what is readable in it."""
    details = readable(part)
    kind = str(details.pop("type"))[:100]
    text = json.dumps(details, ensure_ascii=False)
    if len(text) > LONGEST_DETAILS:
        text = f"{text[:LONGEST_DETAILS]}... and {len(text) - LONGEST_DETAILS} more characters"
    known = f" What is known of it: {text}" if details else ""
    return f"[A part of type {kind} cannot be shown here.{known}]"
