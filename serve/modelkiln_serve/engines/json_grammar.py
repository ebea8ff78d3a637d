"""Writes a JSON schema's objects and arrays as a grammar, in either engine's notation.

The engines' own grammars fix the order of keys, and allow either one layout or endless whitespace.
This one leaves a model its own order and layout, with a bound on each gap.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

# Any order of n keys takes 2^n plain rules, so a larger object is left to `many_members`.
_MOST_UNORDERED_KEYS, _MOST_ORDER_RULES = 6, 512

_KEYWORDS_OF = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
COMBINING = frozenset({"$ref", "anyOf", "oneOf", "allOf"})
_UNFOLLOWED_KEYWORDS = frozenset(
    {"patternProperties", "minProperties", "maxProperties", "propertyNames", "additionalItems"}
    | {"not", "if", "contains", "uniqueItems", "dependentRequired", "dependentSchemas"}
)
_KEYWORDS = COMBINING.union(_UNFOLLOWED_KEYWORDS, {"type", "enum", "const"}, *_KEYWORDS_OF.values())


class UnwritableError(Exception):
    """The notation cannot say what a part of the schema demands. The message names that part."""


def literal(text: str) -> str:
    """Quotes a text for a grammar. Both notations read JSON's escapes."""
    return json.dumps(text, ensure_ascii=False)


def json_literal(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def punctuation(one_of: Callable[[str], str]) -> dict[str, str]:
    """Returns the rules for JSON's punctuation, with all the whitespace that may stand beside it.

    `one_of` writes a character class, which is all that the notations differ in here.
    """
    blank, indent = one_of(r" \n"), one_of(r" \t")
    return {
        "EDGE": f"{blank}{{1,2}}",
        "LINE": rf'"\r"? "\n" "\n"? {indent}{{0,24}}',
        "COMMA": '" "? "," " "? LINE?',
        "COLON": '" "? ":" " "?',
        "OPEN_OBJECT": '"{" " "? LINE?',
        "CLOSE_OBJECT": '" "? LINE? "}"',
        "OPEN_ARRAY": '"[" " "? LINE?',
        "CLOSE_ARRAY": '" "? LINE? "]"',
    }


def may_be_padded(schema: Json) -> bool:
    """Tells whether whitespace may surround a reply.

    A lone scalar gets none, since clients read it as text.
    """
    is_listed = "enum" in schema or "const" in schema
    return not is_listed and schema.get("type") in (None, "object", "array")


def repeated(element: str, least: int, most: int | None) -> str:
    if most is None:
        return f"{element}{{{least},}}" if least else f"{element}*"
    return f"{element}{{{least},{most}}}" if most else ""


class JsonGrammar(ABC):
    """Translates a JSON schema into grammar rules. A subclass gives an engine's notation.

    The rules use those of `punctuation`, which the subclass adds to its grammar.
    """

    def __init__(self, schema: Json) -> None:
        self.rules: dict[str, str] = {}
        self._root, self._order_rules = schema, 0
        self._names: dict[str, str] = {}

    @abstractmethod
    def scalar(self, schema: Json) -> str:
        """Writes a schema that has `enum`, `const`, or one type that is no container."""

    @abstractmethod
    def key_other_than(self, names: list[str]) -> str:
        """Writes a rule for any key that is none of these names."""

    def fallback(self, schema: Json, reason: str) -> str:
        """Writes a schema with keywords that this class does not follow, if the notation can."""
        raise UnwritableError(reason)

    def rule(self, *options: str) -> str:
        """Adds a rule, and returns its name."""
        self.rules[name := f"r{len(self.rules)}"] = " | ".join(filter(None, options))
        return name

    def value(self, schema: Any) -> str:
        """Returns the name of a schema's rule. Equal schemas share one, which ends recursion."""
        if schema is not True and not isinstance(schema, dict):
            raise UnwritableError(f"{json.dumps(schema)[:40]} in the place of a schema")
        node = {} if schema is True else {k: v for k, v in schema.items() if k in _KEYWORDS}
        if (text := json.dumps(node)) not in self._names:
            self._names[text] = name = self.rule()
            self.rules[name] = " | ".join(self._options(node))
        return self._names[text]

    def _options(self, node: Json) -> list[str]:
        if others := _UNFOLLOWED_KEYWORDS & node.keys():
            return [self.fallback(node, min(others))]
        if COMBINING & node.keys():
            return self._combined(node)
        if "enum" in node or "const" in node:
            return [self.scalar(node)]
        implied = [name for name, keywords in _KEYWORDS_OF.items() if keywords & node.keys()]
        types = node.get("type") or implied or list(_KEYWORDS_OF)
        return [self._typed(node, one) for one in (types if isinstance(types, list) else [types])]

    def _combined(self, node: Json) -> list[str]:
        keyword, *beside = sorted(node.keys() - {"type"})
        if beside:
            return [self.fallback(node, " with ".join([keyword, *beside]))]
        options = [self._target(node[keyword])] if keyword == "$ref" else node[keyword]
        if keyword == "allOf" and len(options) > 1:
            return [self.fallback(node, "an allOf of several schemas")]
        if kind := node.get("type"):
            if any(not isinstance(o, dict) or o.get("type", kind) != kind for o in options):
                return [self.fallback(node, f"{keyword} with another type")]
            options = [{"type": kind} | option for option in options]
        return list(map(self.value, options))

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        target: Any = self._root if start == "#" else None
        for key in path:
            places = (
                {str(i): v for i, v in enumerate(target)} if isinstance(target, list) else target
            )
            name = key.replace("~1", "/").replace("~0", "~")
            target = places.get(name) if isinstance(places, dict) else None
        if target is None:
            raise UnwritableError(f"the reference {reference}")
        return target

    def _typed(self, node: Json, kind: str) -> str:
        if kind == "object":
            return self._object(node)
        if kind == "array":
            return self._array(node)
        if (keywords := _KEYWORDS_OF.get("number" if kind == "integer" else kind)) is None:
            raise UnwritableError(f"the type {kind}")
        return self.scalar({"type": kind} | {key: node[key] for key in keywords & node.keys()})

    def _array(self, node: Json) -> str:
        prefix, rest = node.get("prefixItems", []), node.get("items", True)
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if rest is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        if most == 0:
            return "OPEN_ARRAY CLOSE_ARRAY"
        firsts = list(map(self.value, (prefix or [rest])[: most and int(most)]))
        left = most and int(most) - len(firsts)
        more = "" if left == 0 else f"(COMMA {self.value(rest)})"
        tail = f"{repeated(more, max(0, least - len(firsts)), left)} CLOSE_ARRAY"
        for index, item in reversed(list(enumerate(firsts))):
            going_on = f"{'COMMA ' * (index > 0)}{item} {tail}"
            tail = self.rule(going_on, "CLOSE_ARRAY" * (index >= least))
        return f"OPEN_ARRAY {tail}"

    def _object(self, node: Json) -> str:
        """Writes an object's rule, with unlisted keys allowed only after the required ones.

        Otherwise a model might never stop adding them.
        """
        required, other = node.get("required", []), node.get("additionalProperties", True)
        listed = node.get("properties", {})
        listed = listed | {name: other for name in required if name not in listed}
        members = [
            (self.rule(f"{json_literal(name)} COLON {self.value(schema)}"), name in required)
            for name, schema in listed.items()
            if schema is not False or name in required
        ]
        others = ""
        if other is not False:
            one = self.rule(f"{self.key_other_than(list(listed))} COLON {self.value(other)}")
            others = self.rule(f"{one} (COMMA {one})* CLOSE_OBJECT")
        cost = 2 ** len(members)
        if len(members) <= _MOST_UNORDERED_KEYS and self._order_rules + cost <= _MOST_ORDER_RULES:
            self._order_rules += cost
            first = self._in_any_order(members, others)
        else:
            first = self.many_members(members, others)
        return f"OPEN_OBJECT {self.rule(first, 'CLOSE_OBJECT' * (not required))}"

    def _in_any_order(self, members: list[tuple[str, bool]], others: str) -> str:
        """Writes members in any order, with a rule for what may follow each subset of them.

        A subset is a bit mask over `members`.
        """
        needed = sum(1 << bit for bit, (_, is_required) in enumerate(members) if is_required)
        after: dict[int, str] = {}
        for seen in reversed(range(2 ** len(members))):
            may_end = seen & needed == needed
            unseen = ((name, 1 << bit) for bit, (name, _) in enumerate(members) if ~seen >> bit & 1)
            options = [f"{name} {after[seen | bit]}" for name, bit in unseen]
            following = " | ".join(filter(None, [*options, others * may_end]))
            if seen:
                after[seen] = self._after_member(following, may_end)
        return following

    def many_members(self, members: list[tuple[str, bool]], others: str) -> str:
        """Writes a large object's members in the schema's order; optional ones may be skipped.

        A member is its rule's name, and whether it is required. `others` is the rule for unlisted
        keys and the closing brace, or empty if there may be none.
        """
        following, may_end = others, True
        for name, is_required in reversed(members):
            taken = f"{name} {self._after_member(following, may_end)}"
            following = self.rule(taken, "" if is_required else following)
            may_end = may_end and not is_required
        return following

    def _after_member(self, following: str, may_end: bool) -> str:
        return self.rule(following and f"COMMA ({following})", "CLOSE_OBJECT" * may_end)
