"""Takes tool calls out of a reply. What only looks like a call stays text."""

import json
from collections.abc import Collection
from typing import NamedTuple

from modelkiln_serve.chat.markers import partial_marker_length
from modelkiln_serve.chat.tool_formats import ToolCallFormat


class Call(NamedTuple):
    name: str
    arguments: str


class _ObjectEnd:
    """Finds where a growing JSON object closes, reading each character once."""

    def __init__(self) -> None:
        self._read = self._depth = 0
        self._in_string = self._escaped = False

    def find(self, text: str) -> int | None:
        for character in text[self._read :]:
            self._read += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return self._read
        return None


class ToolCallParser:
    """A call is given out when its JSON is whole, so that a client never gets a broken one."""

    def __init__(
        self, form: ToolCallFormat, names: Collection[str], *, inside: bool = False
    ) -> None:
        """`inside`: the prompt has opened a call already."""
        self._form, self._names = form, names
        self._buffer = ""
        self._expecting = inside or form.bare
        self._lead = ""
        """Markers and whitespace before the buffer: text, unless a call is next to them."""
        self._after_call = False
        self._end = _ObjectEnd()

    def feed(self, text: str, *, last: bool) -> tuple[str, list[Call]]:
        self._buffer += text
        texts: list[str] = []
        calls: list[Call] = []
        while self._read_call(texts, calls, last) if self._expecting else self._read_text(texts):
            pass
        if last:
            texts.append(self._buffer)
            self._buffer = ""
        return "".join(texts), calls

    def _read_text(self, texts: list[str]) -> bool:
        """Returns whether a marker was reached."""
        buffer, marker = self._buffer, self._form.start
        found = buffer.find(marker)
        end = found if found >= 0 else len(buffer) - partial_marker_length(buffer, [marker])
        text = buffer[:end].rstrip()
        texts.append(text)
        self._buffer = buffer[len(text) :]
        self._expecting = found >= 0
        return self._expecting

    def _read_call(self, texts: list[str], calls: list[Call], last: bool) -> bool:
        """Returns false when it needs more text."""
        self._skip_markers()
        buffer = self._buffer
        if buffer.startswith("{"):
            end = self._end.find(buffer)
            if end is None and not last:
                return False
            self._end = _ObjectEnd()
            if end is not None and (call := self._parse(buffer[:end])):
                calls.append(call)
                self._buffer, self._lead, self._after_call = buffer[end:], "", True
                return True
        elif not last and any(marker.startswith(buffer) for marker in self._form.markers):
            return False
        if self._after_call:
            # Up to a new opening marker, the lead belongs to the call before.
            self._lead = "".join(self._lead.partition(self._form.start)[1:])
        texts.append(self._lead)
        self._lead, self._expecting, self._after_call = "", False, False
        return True

    def _skip_markers(self) -> None:
        while True:
            rest = self._buffer.lstrip()
            opened = self._after_call or self._form.start in self._lead
            allowed = self._form.markers if opened else (self._form.start,)
            marker = next((one for one in allowed if rest.startswith(one)), "")
            skipped = len(self._buffer) - len(rest) + len(marker)
            if not skipped:
                return
            self._lead += self._buffer[:skipped]
            self._buffer = self._buffer[skipped:]

    def _parse(self, text: str) -> Call | None:
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            name = call.get("name")
            if isinstance(name, str) and name in self._names and isinstance(arguments, dict):
                return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        except (ValueError, RecursionError):
            pass
        return None
