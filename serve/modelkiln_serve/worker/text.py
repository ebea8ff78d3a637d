"""Turns the bytes of tokens into text that is safe to send."""

import codecs

from modelkiln_serve.chat.markers import partial_marker_length


class ReplyText:
    """Holds back half a character, and whatever may turn out to be a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unsent = ""
        self._held = 0
        self.sent_length = 0
        self.stopped = False

    @property
    def length(self) -> int:
        return self.sent_length + len(self._unsent)

    def add(self, piece: bytes) -> None:
        searched = len(self._unsent) - self._held
        self._unsent += self._decoder.decode(piece)
        if not self._stops:
            return
        # The stop that is completed first wins, so the outcome does not depend on token borders.
        found = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := self._unsent.find(stop, searched)) >= 0
        ]
        if found:
            self._unsent, self._held, self.stopped = self._unsent[: min(found)[1]], 0, True
        else:
            self._held = partial_marker_length(self._unsent, self._stops)

    def take(self, *, last: bool) -> str:
        if last and not self.stopped:
            self._unsent += self._decoder.decode(b"", final=True)
            self._held = 0
        safe = len(self._unsent) - self._held
        text, self._unsent = self._unsent[:safe], self._unsent[safe:]
        self.sent_length += len(text)
        return text
