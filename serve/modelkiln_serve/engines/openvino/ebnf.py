"""Writes a JSON schema in XGrammar's EBNF, since GenAI has no setting that bounds whitespace."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from modelkiln_serve.engines.json_grammar import (
    Json,
    JsonGrammar,
    UnwritableError,
    json_literal,
    literal,
    may_be_padded,
    punctuation,
    repeated,
)
from modelkiln_serve.engines.openvino.ebnf_numbers import number_options
from modelkiln_serve.engines.openvino.ebnf_strings import (
    FORMATS,
    OPTION_END,
    pattern_of,
)
from modelkiln_serve.engines.openvino.schema_limits import MOST_PLACES_OF_ONE

# The most nodes in the tries of `key_other_than`. Each costs a pass over the vocabulary.
_MOST_KEY_PLACES = 24
_PLAIN = r'[^"\\\0-\x1f]'
_NOT_PLAIN = '"\\'
# What follows a rule, in `(= ...)`, lets XGrammar judge most tokens once instead of at each step.
_SHARED = punctuation("[{}]".format)
_SHARED["LINE"] += r" (= [^ \t\r\n])"
_SHARED["ESCAPE"] = r'["\\/bfnrt] | "u" [0-9a-fA-F]{4}'
_SHARED["REST"] = rf'("\"" | {_PLAIN} REST | "\\" ESCAPE REST) (= [ \r\n,:}}\]])'


class _Ebnf(JsonGrammar):
    """A JSON grammar in XGrammar's notation."""

    _key_places = 0

    def scalar(self, schema: Json) -> str:
        if "enum" in schema or "const" in schema:
            return self._listed(schema)
        if schema["type"] == "string":
            return self._string(schema)
        if "multipleOf" in schema:
            raise UnwritableError("multipleOf")
        if schema["type"] in ("boolean", "null"):
            return '"null"' if schema["type"] == "null" else '"true" | "false"'
        return " | ".join(option + OPTION_END for option in number_options(schema))

    def key_other_than(self, names: list[str]) -> str:
        """Writes a rule for any other key, as a trie over the letters of the listed names.

        Where the budget of _MOST_KEY_PLACES ends, keys that go on like a listed name are excluded.
        """
        texts = {json.dumps(name, ensure_ascii=False)[1:] for name in names}
        starts = sorted({text[:n] for text in texts for n in range(len(text))}, key=_shortest_first)
        starts = [start for start in starts if "\\" not in start]
        starts = starts[: max(1, _MOST_KEY_PLACES - self._key_places)]
        self._key_places += len(starts)
        rules: dict[str, str] = {}
        for start in reversed(starts):
            nexts = sorted({text[len(start)] for text in texts if text.startswith(start)})
            longer = (f"{literal(c)} {rules[start + c]}" for c in nexts if start + c in rules)
            ended = "" if '"' in nexts else literal('"')
            rules[start] = self.rule(f"{_none_of(nexts)} REST", ended, *longer)
        return rf'"\"" {rules.get("", "REST")}'

    def _listed(self, schema: Json) -> str:
        """Writes the values of `enum` or `const` that satisfy the schema's other keywords."""
        from jsonschema import Draft202012Validator

        # A pattern or a reference could take any time to check.
        simple = ("type", "enum", "const", "minimum", "maximum", "minLength", "maxLength")
        if beside := schema.keys() - {*simple, "format"}:
            raise UnwritableError(f"{min(beside)} with enum or const")
        values = [schema["const"]] if "const" in schema else schema["enum"]
        others = {k: v for k, v in schema.items() if k != "enum" or "const" in schema}
        if not (values := list(filter(Draft202012Validator(others).is_valid, values))):
            raise UnwritableError("an enum with no value that fits")
        return " | ".join(json_literal(value) + OPTION_END for value in values)

    def _string(self, schema: Json) -> str:
        keywords = sorted(schema.keys() - {"type"})
        if len(keywords) > 1 and {"pattern", "format"} & {*keywords}:
            raise UnwritableError(" with ".join(keywords))
        if "format" in schema:
            if schema["format"] not in FORMATS:
                raise UnwritableError(f"the format {schema['format']}")
            inside = pattern_of(f"^({FORMATS[schema['format']]})$")
        elif "pattern" in schema:
            inside = pattern_of(schema["pattern"])
        elif keywords:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            if (places := least if most is None else int(most)) <= MOST_PLACES_OF_ONE:
                return self._counted(least, places, goes_on=most is None)
            inside = repeated(_PLAIN, least, most and int(most))
        else:
            return r'"\"" REST'
        return rf'"\"" {inside} "\""'

    def _counted(self, least: int, places: int, *, goes_on: bool) -> str:
        """Writes a string of bounded length, with one rule for each character's position.

        XGrammar's own repeats take up to seconds for each token.
        """
        rest = "REST" if goes_on else literal('"')
        for place in reversed(range(places)):
            ended = literal('"') * (place >= least)
            rest = self.rule(ended, f"{_PLAIN} {rest}", rf'"\\" ["\\/bfnrt] {rest}')
        return rf'"\"" {rest}'


def _none_of(characters: list[str]) -> str:
    """Writes a character class that excludes these characters.

    XGrammar negates only ASCII, so excluding any other character excludes all that are not ASCII.
    """
    if all(map(str.isascii, characters)):
        return f"[^{_codes(map(ord, characters))}{_PLAIN[2:]}"
    return f"[{_codes(sorted({*range(32, 127)} - {*map(ord, [*characters, *_NOT_PLAIN])}))}]"


def _codes(codes: Iterable[int]) -> str:
    return "".join(rf"\u{code:04x}" for code in codes)


def _shortest_first(text: str) -> tuple[int, str]:
    return len(text), text


def ebnf_of(schema: Json) -> str:
    """Returns a schema's grammar. Raises UnwritableError if EBNF cannot express the schema."""
    return _cached_ebnf(json.dumps(schema))


@lru_cache(maxsize=64)
def _cached_ebnf(text: str) -> str:
    root = (grammar := _Ebnf(schema := json.loads(text))).value(schema)
    rules = "\n".join(f"{name} ::= {body}" for name, body in (grammar.rules | _SHARED).items())
    # XGrammar prints such a letter as \xNN, and reads that back together with any digit after it.
    rules = re.sub(r"(?<=[\x7f-\xff])(?=[0-9a-fA-F])", '" "', rules)
    first, *others = rules.split(OPTION_END)
    rules = first + "".join(f" end{index} {text}" for index, text in enumerate(others))
    ends = "".join(f'end{index} ::= ""\n' for index in range(len(others)))
    edge = "EDGE?" * may_be_padded(schema)
    return f"root ::= {edge} {root} {edge}\n{rules}\n{ends}"
