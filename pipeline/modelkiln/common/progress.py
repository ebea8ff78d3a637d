"""Defines how the pipeline reports its progress. The default reports nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float, float], None]
"""A callback that takes how much is done, and the total."""
Begin = Callable[[str], Advance]
"""A callback that ends the current stage and begins one with the given label."""


class Progress:
    """Receives stages and notes, and ignores them. A subclass shows them."""

    @contextmanager
    def stage(self, label: str) -> Iterator[Advance]:
        yield lambda done, total: None

    def note(self, text: str) -> None:
        """Tells the user something that they should know now."""


SILENT = Progress()


def duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{max(1, seconds):.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
