"""Keeps a client's text from becoming control tokens, whatever a template does with it.

Before rendering, a random mark is put after each of the client's characters that could start a
control token. In the rendered prompt, the marks then tell the client's tokens from the template's
own.
"""

import re
import secrets
from functools import lru_cache
from itertools import accumulate
from typing import Any

from modelkiln_serve.chat.patterns import atoms, is_tag
from modelkiln_serve.chat.template import Message
from modelkiln_serve.engines.control_tokens import with_cuts

# Digits pass unchanged through `tojson`, `repr` and changes of case.
_MARK = f"{secrets.randbelow(10**12):012}"
_BARS = "|｜"


class Shield:
    """Marks a client's text before rendering, and defuses its control tokens afterwards."""

    def __init__(self, template: str, control_tokens: frozenset[str], image_mark: str) -> None:
        tags = frozenset(filter(is_tag, atoms(template))) if control_tokens else frozenset()
        self._tokens = control_tokens | tags
        # A template may look for a tag such as </think> in a message, and the model knows it there.
        self._in_messages = _MarkInserter(control_tokens, {*(tags - control_tokens), image_mark})
        # But a tool's result could end itself with one, such as </tool_response>.
        self._in_results = _MarkInserter(self._tokens, {image_mark})

    def marked(self, value: Any) -> Any:
        """Marks the strings of a JSON value that came from the client."""
        return self._in_messages.marked(value)

    def marked_message(self, message: Message) -> Any:
        marker = self._in_results if message["role"] == "tool" else self._in_messages
        return marker.marked(message)

    def cut(self, rendered: str) -> str:
        """Removes the marks, and puts a `CUT` into each token that starts at a marked character."""
        pieces = rendered.split(_MARK)
        text, signs = "".join(pieces), [end - 1 for end in accumulate(map(len, pieces[:-1]))]
        # A template can write the bracket before a client's bar, as Qwen3-Coder does with keys.
        brackets = [sign - 1 for sign in signs if sign > 0 and text[sign] in _BARS]
        return with_cuts(text, self._tokens, signs + brackets)


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


class _MarkInserter:
    """Inserts the marks into every string of a JSON value, except inside the `exempt` texts."""

    def __init__(self, tokens: frozenset[str], exempt: set[str]) -> None:
        signs = {one if one[0].isalnum() or one[0].isspace() else one[0] for one in tokens}
        self._exempt = exempt - {""}
        # Some templates look for a bracket with its bar, so those two stay together.
        options = [*self._exempt, *(f"<{bar}" for bar in _BARS), *signs, *_BARS]
        self._pattern = re.compile("|".join(map(re.escape, options)))

    def marked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(self._with_mark, value)
        if isinstance(value, dict):
            return {self.marked(key): self.marked(item) for key, item in value.items()}
        return list(map(self.marked, value)) if isinstance(value, list) else value

    def _with_mark(self, found: re.Match[str]) -> str:
        text = found[0]
        if text in self._exempt:
            return text
        return text + _MARK if text[-1] in _BARS and len(text) == 2 else text[0] + _MARK + text[1:]


shield_of = lru_cache(maxsize=64)(Shield)
