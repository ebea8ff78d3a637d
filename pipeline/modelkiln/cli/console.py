"""Prints the closing summary on standard output, and errors on standard error."""

import re
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from modelkiln.reports.overview import HEADINGS, overview_rows
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.reports.summary import facts
from modelkiln.repository.variants import FAULTS, variant_table

_COLOURS = {"passed": "green", "failed": "bold red", "deferred": "yellow", "skipped": "dim"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def new_console(*, stderr: bool = False) -> Console:
    # Names and replies are users' text: no markup, and no wrapping inside a command.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Makes text safe to print, by replacing its control characters."""
    return Text(_CONTROL.sub("?", text), style)


def print_error(message: str) -> None:
    new_console(stderr=True).print(Text("error: ", "bold red") + plain(message))


def print_report(report: Report) -> None:
    console = new_console()
    for artifact in [] if report.brief else report.artifacts:
        console.print()
        for text in _artifact_lines(artifact):
            console.print(text)
    if report.variants:
        rows, notes = variant_table(report.variants)
        _print_table(rows)
        console.print(plain("".join(f"\n{note}" for note in notes), "dim"), end="\n" * bool(notes))
    if report.table:
        _print_table(report.table)
    has_tables = report.variants or report.table
    if report.lines and (has_tables or (report.artifacts and not report.brief)):
        console.print()
    for line in report.lines:
        console.print(plain(line))


def print_overview(report: Report) -> None:
    _print_table([HEADINGS, *overview_rows(report)])


def _print_table(rows: list[list[str]]) -> None:
    """Prints a table at its full width: one fitted to a CI log's 80 columns cuts the names."""
    console = new_console()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    console.print()
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        style = "bold" if row is rows[0] else "red" if row[-1].startswith(FAULTS) else ""
        console.print(plain(line.rstrip(), style))


def _artifact_lines(artifact: ArtifactReport) -> Iterator[Text]:
    yield plain(artifact.served_name, "bold") + plain(f"  {facts(artifact)}")
    if artifact.path:
        yield plain(f"  {artifact.path}")
    if artifact.error:
        yield plain("  Not made", "bold red")
    for line in artifact.lines:
        yield plain(f"  {line}")
    for gate in artifact.gates:
        status = plain(f"{gate.status:<9}", _COLOURS[gate.status])
        yield plain(f"  {gate.gate:<11}") + status + plain(gate.message.partition("\n")[0])
        for warning in gate.warnings:
            yield plain(f"{'':<13}warning  ", "yellow") + plain(warning)
    for line in artifact.in_words():
        yield plain(f"  {line}")
    if artifact.reused:
        yield plain(f"  From the cache: {', '.join(artifact.reused)}", "dim")
    for destination in artifact.published:
        yield plain(f"  Published to {destination}")
    for server, command in artifact.commands.items():
        yield plain(f"  Serve with {server}, as {' or '.join(artifact.names[server])}:")
        yield plain(f"    {command}", "cyan")
