"""How the pipeline tells what it is doing. The default says nothing."""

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
