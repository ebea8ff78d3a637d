"""How the pipeline tells what it is doing. The default says nothing."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float, float], None]
"""Takes how much is done, and the total."""


class Progress:
    """Two stages can be under way at once, on different threads."""

    @contextmanager
    def stage(self, label: str) -> Iterator[Advance]:
        yield lambda done, total: None

    def note(self, text: str) -> None:
        """Something that the user should know now."""


SILENT = Progress()


@contextmanager
def estimated(advance: Advance, seconds: float) -> Iterator[Advance]:
    """Moves by the clock, for a step that should take this long, until it counts its own work."""
    started, counts = time.monotonic(), threading.Event()

    def tick() -> None:
        while not counts.wait(1):
            elapsed = time.monotonic() - started
            advance(elapsed, max(seconds, 1.25 * elapsed))

    def counted(done: float, total: float) -> None:
        counts.set()
        advance(done, total)

    (ticker := threading.Thread(target=tick, daemon=True)).start()
    try:
        yield counted
    finally:
        counts.set()
        ticker.join()


def duration(seconds: float) -> str:
    return f"{max(1, seconds):.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
