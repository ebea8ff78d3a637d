"""Shows progress on standard error: bars on a terminal, and plain lines in a CI log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.text import Text

from modelkiln.cli.console import new_console, plain
from modelkiln.common.progress import Advance, Progress, duration

LINE_SECONDS = 10.0


def _time_left(task: bars.Task) -> str:
    """Estimates a step's remaining time in words, or returns "" if there is no estimate.

    It extrapolates from the step's first and latest counts, so that start-up is left out. A step
    that counts nothing, has counted everything or is overdue gets no figure.
    """
    if not task.total or "first" not in task.fields:
        return ""
    (started, done_then), latest = task.fields["first"], task.fields["latest"]
    if task.completed <= done_then:
        return ""
    pace = (latest - started) / (task.completed - done_then)
    left = latest + pace * (task.total - task.completed) - time.monotonic()
    return f"about {duration(left)} left" if left > 0 else ""


class _TimeLeftColumn(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(_time_left(task), "progress.remaining")


class ConsoleProgress(Progress):
    def __init__(self) -> None:
        self._console = new_console(stderr=True)
        self._lock = threading.Lock()
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            _TimeLeftColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )

    @contextmanager
    def stage(self, label: str) -> Iterator[Advance]:
        started, done = time.monotonic(), threading.Event()
        with self._lock:
            if self._console.is_terminal:
                self._bars.start()
            else:
                self.note(f"{label} ...")
            task = self._bars.add_task(label, total=None)
            shown = self._bars.tasks[-1]
        lines = threading.Thread(target=self._report_until, args=(done, shown), daemon=True)
        if not self._console.is_terminal:
            lines.start()

        def advance(completed: float, total: float) -> None:
            now = time.monotonic()
            first = shown.fields.get("first", (now, completed))
            self._bars.update(task, completed=completed, total=total, first=first, latest=now)

        try:
            yield advance
        finally:
            done.set()
            if not self._console.is_terminal:
                lines.join()
            with self._lock:
                self._bars.remove_task(task)
                if self._console.is_terminal and not self._bars.tasks:
                    self._bars.stop()
        if self._console.is_terminal:
            self._console.print(plain(f"{label} ({time.monotonic() - started:.1f} s)", "dim"))

    def note(self, text: str) -> None:
        self._console.print(plain(text))

    def _report_until(self, done: threading.Event, task: bars.Task) -> None:
        """Prints the step's progress until it is done, less often the longer it runs."""

        while not done.wait(max(LINE_SECONDS, (task.elapsed or 0) / 4)):
            left = _time_left(task)
            state = f"{int(task.percentage)}%, {left}" if left else "still running"
            self.note(f"{task.description}: {state}")
