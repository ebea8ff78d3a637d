"""Turns the bytes of tokens into text that is safe to send."""

import codecs


class ReplyText:
    """A reply's text, which holds back an incomplete character and any start of a stop string."""

    def __init__(self, stops: tuple[str, ...] = ()) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unsent = ""
        self._held = 0
        self.sent_length = 0
        self.stopped: str | None = None
        """The stop string that ended it."""

    @property
    def length(self) -> int:
        return self.sent_length + len(self._unsent)

    def add(self, piece: bytes) -> str:
        """Appends a token's bytes, and returns the characters that they complete."""
        searched, text = len(self._unsent) - self._held, self._decoder.decode(piece)
        self._unsent += text
        if self._stops:
            self._search(searched)
        return text

    def stop_at(self, stops: tuple[str, ...], start: int) -> None:
        """Looks for these stop strings from the offset `start` on, which must still be unsent."""
        self._stops = stops
        self._search(start - self.sent_length)

    def cut(self, length: int) -> None:
        """Discards the unsent text beyond the offset `length`."""
        self._unsent = self._unsent[: length - self.sent_length]
        self._decoder.reset()

    def take(self, *, last: bool, up_to: int | None = None) -> str:
        """Returns the text that is safe to send, or that up to the offset `up_to`, as sent."""
        if last and not self.stopped:
            self._unsent += self._decoder.decode(b"", final=True)
            self._held = 0
        safe = len(self._unsent) - self._held if up_to is None else up_to - self.sent_length
        text, self._unsent = self._unsent[:safe], self._unsent[safe:]
        self.sent_length += len(text)
        return text

    def _search(self, start: int) -> None:
        # The stop that is completed first wins, so the outcome does not depend on token borders.
        found = [
            (place + len(stop), place, stop)
            for stop in self._stops
            if (place := self._unsent.find(stop, start)) >= 0
        ]
        if found:
            _, place, self.stopped = min(found)
            self._unsent, self._held = self._unsent[:place], 0
        else:
            self._held = _partial_stop_length(self._unsent[start:], self._stops)


def _partial_stop_length(text: str, stops: tuple[str, ...]) -> int:
    """Returns how many trailing characters may yet grow into a stop string."""
    longest = 0
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
