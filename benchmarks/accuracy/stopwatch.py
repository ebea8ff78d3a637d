"""Prints where an export's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln.common.progress import Advance, Progress


class Stopwatch(Progress):
    def note(self, text: str) -> None:
        print(f"{time.strftime('%H:%M:%S')} {text}", flush=True)

    @contextmanager
    def stage(self, label: str) -> Iterator[Advance]:
        started = time.monotonic()
        yield lambda done, total: None
        self.note(f"  {label}: {time.monotonic() - started:.0f} s")
