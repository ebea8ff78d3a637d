"""Splits a leading `<think>` block from the answer."""

from modelkiln_serve.chat.markers import partial_marker_length
from modelkiln_serve.chat.tool_formats import THINK_END, THINK_START


class ReasoningSplitter:
    def __init__(self, *, inside: bool) -> None:
        """`inside`: the prompt has opened the block already."""
        self._state = "reasoning" if inside else "undecided"
        self._buffer = ""
        self._trim = inside

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        self._buffer += text
        if self._state == "undecided":
            start = self._buffer.lstrip()
            if start.startswith(THINK_START):
                self._state, self._buffer, self._trim = "reasoning", start[len(THINK_START) :], True
            elif THINK_START.startswith(start) and not last:
                return "", ""
            else:
                self._state = "answer"
        reasoning = self._take_reasoning(last) if self._state == "reasoning" else ""
        if self._state != "answer":
            return reasoning, ""
        self._trim_start()
        answer, self._buffer = self._buffer, ""
        return reasoning, answer

    def _take_reasoning(self, last: bool) -> str:
        self._trim_start()
        reasoning, ended, answer = self._buffer.partition(THINK_END)
        if ended:
            self._state, self._buffer, self._trim = "answer", answer, True
            return reasoning.rstrip()
        held = 0 if last else partial_marker_length(reasoning, [THINK_END])
        certain = reasoning[: len(reasoning) - held].rstrip()
        self._buffer = reasoning[len(certain) :]
        return certain

    def _trim_start(self) -> None:
        if self._trim:
            self._buffer = self._buffer.lstrip()
            self._trim = not self._buffer
