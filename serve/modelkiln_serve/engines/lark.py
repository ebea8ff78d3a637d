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
# The width of a rule's parameter.
_PARAMETER_BITS = 64
_TERMINALS = punctuation("/[{}]/".format) | {"KEY": r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'}


class _Lark(JsonGrammar):
    """A JSON grammar in llguidance's notation."""

    def scalar(self, schema: Json) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _OPTIONS})}")

    def key_other_than(self, names: list[str]) -> str:
        if not names:
            return "KEY"
        name = f"KEY{len(self.rules)}"
        self.rules[name] = f"KEY & ~({' | '.join(map(json_literal, names))})"
        return name

    def many_members(self, members: list[tuple[str, bool]], others: str) -> str:
        """Writes members in any order, with parametric rules that have a bit for each one seen."""
        if not 0 < len(members) <= _PARAMETER_BITS:
            return super().many_members(members, others)
        required = [name for name, is_required in members if is_required]
        names = required + [name for name, is_required in members if not is_required]
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        if_more = "" if others else f" %if not(is_ones([0:{len(names)}]))"
        member, after = f"member{len(self.rules)}", f"after{len(self.rules)}"
        options = [
            f"{name} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, name in enumerate(names)
        ]
        self.rules[f"{member}::_"] = " | ".join(options + [others + if_complete] * bool(others))
        self.rules[f"{after}::_"] = f"COMMA {member}::_{if_more} | CLOSE_OBJECT{if_complete}"
        return f"{member}::0x0"

    def fallback(self, schema: Json, reason: str) -> str:
        # Away from the root, a reference would lead nowhere.
        has_reference = '"$ref"' in json.dumps(schema)
        return super().fallback(schema, reason) if has_reference else self.scalar(schema)


def lark_of(schema: Json) -> str:
    """Writes a schema's grammar, or leaves the whole schema to llguidance if that fails."""
    try:
        root = (grammar := _Lark(schema)).value(schema)
    except UnwritableError:
        root = (grammar := _Lark(schema)).scalar(schema)
    rules = "\n".join(f"{name}: {body}" for name, body in (grammar.rules | _TERMINALS).items())
    edge = "EDGE?" * may_be_padded(schema)
    return f"start: {edge} {root} {edge}\n{rules}\n"
