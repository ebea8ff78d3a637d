"""Progress on standard error, and the closing summary on standard output."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from modelkiln.common.progress import Advance, Progress
from modelkiln.reports.overview import HEADINGS, overview_rows
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.reports.summary import facts

_COLOURS = {"passed": "green", "failed": "bold red", "deferred": "yellow", "skipped": "dim"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _console(*, stderr: bool = False) -> Console:
    # Names and replies are users' text: no markup, and no wrapping inside a command.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("?", text), style)


class ConsoleProgress(Progress):
    """A bar on a terminal, and plain lines in CI."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._lock = threading.Lock()
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )

    @contextmanager
    def stage(self, label: str) -> Iterator[Advance]:
        started = time.monotonic()
        with self._lock:
            if self._console.is_terminal:
                self._bars.start()
            else:
                self.note(f"{label} ...")
            task = self._bars.add_task(label, total=None)
        try:
            yield lambda done, total: self._bars.update(task, completed=done, total=total)
        finally:
            with self._lock:
                self._bars.remove_task(task)
                if self._console.is_terminal and not self._bars.tasks:
                    self._bars.stop()
        if self._console.is_terminal:
            self._console.print(_plain(f"{label} ({time.monotonic() - started:.1f} s)", "dim"))

    def note(self, text: str) -> None:
        self._console.print(_plain(text))


def print_error(message: str) -> None:
    _console(stderr=True).print(Text("error: ", "bold red") + _plain(message))


def print_report(report: Report) -> None:
    console = _console()
    for line in report.lines:
        console.print(_plain(line))
    for artifact in report.artifacts:
        console.print()
        for text in _artifact_lines(artifact):
            console.print(text)


def print_overview(report: Report) -> None:
    """Padded by hand, since a table that is fitted to a CI log's 80 columns cuts the names."""
    console, rows = _console(), [HEADINGS, *overview_rows(report)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    console.print()
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        style = "bold" if row is HEADINGS else "red" if row[-1].startswith("failed") else ""
        console.print(_plain(line.rstrip(), style))


def _artifact_lines(artifact: ArtifactReport) -> Iterator[Text]:
    yield _plain(artifact.served_name, "bold") + _plain(f"  {facts(artifact)}")
    if artifact.path:
        yield _plain(f"  {artifact.path}")
    if artifact.error:
        yield _plain("  Not made", "bold red")
    for line in artifact.lines:
        yield _plain(f"  {line}")
    for gate in artifact.gates:
        status = _plain(f"{gate.status:<9}", _COLOURS[gate.status])
        yield _plain(f"  {gate.gate:<10}") + status + _plain(gate.message.partition("\n")[0])
        for warning in gate.warnings:
            yield _plain(f"{'':<12}warning  ", "yellow") + _plain(warning)
    if artifact.reused:
        yield _plain(f"  From the cache: {', '.join(artifact.reused)}", "dim")
    for destination in artifact.published:
        yield _plain(f"  Published to {destination}")
    for server, command in artifact.commands.items():
        yield _plain(f"  Serve with {server}:")
        yield _plain(f"    {command}", "cyan")
