"""Writes a JSON schema in llguidance's Lark notation. llguidance compiles strings and numbers."""

import json

from modelkiln_serve.engines.json_grammar import (
    Json,
    JsonGrammar,
    UnwritableError,
    json_literal,
    may_be_padded,
    punctuation,
)

LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""The fixed JSON layout of any part of a schema that llguidance compiles by itself."""

_OPTIONS = LAYOUT | {"json_allow_general_unicode_escapes": True}
_TERMINALS = punctuation("/[{}]/".format) | {"KEY": r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'}


class _Lark(JsonGrammar):
    def scalar(self, schema: Json) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _OPTIONS})}")

    def key_other_than(self, names: list[str]) -> str:
        if not names:
            return "KEY"
        name = f"KEY{len(self.rules)}"
        self.rules[name] = f"KEY & ~({' | '.join(map(json_literal, names))})"
        return name

    def unusual(self, schema: Json, reason: str) -> str:
        # Away from the root, a reference would lead nowhere.
        has_reference = '"$ref"' in json.dumps(schema)
        return super().unusual(schema, reason) if has_reference else self.scalar(schema)


def lark_of(schema: Json) -> str:
    """Writes a schema's grammar, or leaves the whole schema to llguidance if that fails."""
    try:
        root = (grammar := _Lark(schema)).value(schema)
    except UnwritableError:
        root = (grammar := _Lark(schema)).scalar(schema)
    rules = "\n".join(f"{name}: {body}" for name, body in (grammar.rules | _TERMINALS).items())
    edge = "EDGE?" * may_be_padded(schema)
    return f"start: {edge} {root} {edge}\n{rules}\n"
