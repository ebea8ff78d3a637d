"""Writes a command's report to files for CI: JUnit XML, a Markdown summary, and one HTML page."""

from dataclasses import dataclass
from pathlib import Path

from modelkiln.reports.report import Report
from modelkiln_serve.common.errors import InputError, MachineError


@dataclass(frozen=True)
class ReportFiles:
    """Holds the paths of the report files that were asked for."""

    junit: Path | None = None
    html: Path | None = None
    summary: Path | None = None
    """The Markdown file, which is appended to, as GitHub's step summary must be."""

    def prepare(self) -> None:
        """Creates the files, so that a wrong path is refused before the work and not after it."""
        for file in filter(None, (self.junit, self.html, self.summary)):
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.open("ab").close()
            except OSError as error:
                raise InputError(f"cannot write a report to {file}: {error.strerror}") from error

    def write(self, command: str, report: Report) -> None:
        if not (self.junit or self.html or self.summary):
            return
        from modelkiln.reports.junit import render_junit
        from modelkiln.reports.page import render_page
        from modelkiln.reports.summary import render_summary

        for file, render, mode in (
            (self.junit, render_junit, "wb"),
            (self.html, render_page, "wb"),
            (self.summary, render_summary, "ab"),
        ):
            if not file:
                continue
            try:
                with file.open(mode) as stream:
                    stream.write(render(command, report).encode())
            except OSError as error:
                raise MachineError(f"cannot write a report to {file}: {error.strerror}") from error
