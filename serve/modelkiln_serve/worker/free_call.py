"""Lets the model try a forced tool call unconstrained, before the schema is enforced.

So the model's own call is kept whenever it fits the schema, whatever its format and its tokens.
"""

import json
from typing import Any

from modelkiln_serve.chat.arguments.values import options_of, property_of
from modelkiln_serve.chat.forced import CALL_SIGN, forced_call_json
from modelkiln_serve.chat.reply import Call, Expectation
from modelkiln_serve.engines.json_grammar import Json
from modelkiln_serve.engines.schemas import Checker
from modelkiln_serve.worker.opening import Opening

# A model may say a sentence or two beside its calls.
_MOST_PROSE_CHARACTERS, _MOST_BLANK_TOKENS = 240, 32


class FreeCall(Opening):
    """Watches an unconstrained reply for tool calls that satisfy `tool_choice`.

    No text after the reasoning is sent until the attempt has succeeded or failed.
    """

    def __init__(self, free: Expectation, forced: Expectation, schema: Json) -> None:
        super().__init__(free, awaits_schema=True)
        self._forced, self._checker = forced, Checker.of(schema)
        self._accepted, self._prose, self._blank_tokens = "", "", 0
        self._is_over, self._length_before_calls = False, 0

    def add(self, token: int, text: str) -> None:
        super().add(token, text)
        self._blank_tokens = 0 if text.strip() or self._is_reasoning else self._blank_tokens + 1
        reasons_again = bool(self._accepted) and self._parser.state == "reasoning"
        self._is_over |= reasons_again or self._blank_tokens > _MOST_BLANK_TOKENS

    def end(self) -> None:
        super().end()
        if self._accepted and not self._is_over:
            self._accepted += self._prose
        self._is_over = True

    def reach_token_limit(self) -> None:
        self._is_over |= not self._is_reasoning

    @property
    def awaits_schema(self) -> bool:
        return True

    @property
    def schema_is_due(self) -> bool:
        return self._is_over

    @property
    def committed_length(self) -> int:
        return self._length_before_calls if self._accepted else super().committed_length

    @property
    def accepted_calls(self) -> str:
        return self._accepted if self._is_over else ""

    def _on_parsed(self, content: str, calls: list[Call]) -> None:
        """Keeps each call that fits, and ends the attempt at a wrong call or too many words."""
        self._prose += content
        # The front's parser would mistake such prose for the start of a forced call.
        is_misleading = self._prose.lstrip().startswith("{") or CALL_SIGN in self._prose
        self._is_over |= is_misleading or len(self._prose) > _MOST_PROSE_CHARACTERS
        for call in calls:
            if self._is_over or not (written := self._if_valid(call)):
                self._is_over = True
                return
            self._length_before_calls = self.committed_length
            self._accepted, self._prose = self._accepted + self._prose + CALL_SIGN + written, ""
            self._is_over = self.expected.single_call

    def _if_valid(self, call: Call) -> str | None:
        """Serializes a call as the front parses a forced one. Returns None if it does not fit."""
        arguments, schema = json.loads(call.arguments), self.expected.tools[call.name]
        ordered = forced_call_json(call.name, _in_order(arguments, schema, schema), self._forced)
        is_asked_for = self._forced.named in (None, call.name) and self._checker.accepts(ordered)
        return forced_call_json(call.name, arguments, self._forced) if is_asked_for else None


def _in_order(value: Any, schema: Any, root: Json) -> Any:
    """Sorts keys as the schema lists them, since a few grammars allow only that order."""
    options = options_of(schema, root)
    if isinstance(value, list):
        items = next((one["items"] for one in options if "items" in one), None)
        return [_in_order(item, items, root) for item in value]
    if not isinstance(value, dict):
        return value
    listed = (key for one in options for key in one.get("properties", ()) if key in value)
    keys = dict.fromkeys([*listed, *value])
    return {key: _in_order(value[key], property_of(schema, key, root), root) for key in keys}
