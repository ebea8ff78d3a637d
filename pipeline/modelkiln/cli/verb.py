"""Gives every command `--json`, `--debug`, report files, exit codes and a clean standard output."""

import errno
import functools
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from modelkiln_serve.common.errors import InputError, KilnError, MachineError

if TYPE_CHECKING:
    from modelkiln.reports.files import ReportFiles
    from modelkiln.reports.report import Report

_INTERRUPTED = 130
_FILE = click.Path(path_type=Path, readable=False)


class Verb(click.Command):
    """A command that refuses repeated options, and reports usage errors as JSON with `--json`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            self._refuse_repeats(ctx, args)
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json:
                failure = {"ok": False, "error": error.format_message(), "artifacts": []}
                click.echo(json.dumps(failure))
            raise

    def _refuse_repeats(self, ctx: click.Context, args: list[str]) -> None:
        """Refuses an option that takes one value and got several: click would keep the last."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in (each for each in given if isinstance(each, click.Option)):
            is_switch = option.is_flag and not option.secondary_opts
            if given.count(option) > 1 and not (option.multiple or is_switch):
                name = "/".join(option.opts + option.secondary_opts)
                raise click.UsageError(f"{name} is given more than once; it takes one value", ctx)


def verb(name: str) -> Callable[[Callable[..., "Report"]], click.Command]:
    """Makes a command of a function that takes `progress` and its options, and gives a report."""

    def decorate(function: Callable[..., "Report"]) -> click.Command:
        @click.command(name, cls=Verb)
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON object and no more.")
        @click.option("--markdown", is_flag=True, help="Print Markdown, as for a pull request.")
        @click.option("--debug", is_flag=True, help="Show the traceback of an error.")
        @click.option("--junit", type=_FILE, metavar="FILE", help="Write a JUnit XML report.")
        @click.option("--html", type=_FILE, metavar="FILE", help="Write a one-page HTML report.")
        @click.option(
            "--summary",
            type=_FILE,
            metavar="FILE",
            envvar="GITHUB_STEP_SUMMARY",
            help="Append a Markdown report. Default: GitHub's step summary, in its jobs.",
        )
        @functools.wraps(function)
        def command(as_json: bool, markdown: bool, debug: bool, **options: Any) -> None:
            from modelkiln.reports.files import ReportFiles

            files = ReportFiles(*(options.pop(key) for key in ("junit", "html", "summary")))
            form = "json" if as_json else "markdown" if markdown else "text"
            _run(name, functools.partial(function, **options), form, debug, files)

        return command

    return decorate


def _run(
    name: str, call: Callable[..., "Report"], form: str, debug: bool, files: "ReportFiles"
) -> NoReturn:
    from modelkiln.cli.console import print_error, print_overview, print_report
    from modelkiln.cli.progress import ConsoleProgress
    from modelkiln.reports.report import Report
    from modelkiln.reports.summary import render_summary

    # CI runners cancel a job with SIGTERM; it must clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    exit_code = 0
    try:
        files.prepare()
        with _output_to_stderr():
            report = call(progress=ConsoleProgress())
    except KeyboardInterrupt:
        report, exit_code = Report(ok=False, error="interrupted"), _INTERRUPTED
    except Exception as raised:
        if debug:
            traceback.print_exc()
        error = _explained(raised)
        report, exit_code = error.report or Report(ok=False, error=str(error)), error.exit_code
    try:
        files.write(name, report)
    except KilnError as error:
        # If the command failed too, keep its exit code, which matters more.
        exit_code = exit_code or report.failed_with(error).exit_code
    if form == "json":
        click.echo(json.dumps(report.model_dump(mode="json"), indent=1))
    elif form == "markdown":
        click.echo(render_summary(name, report).strip())
    else:
        print_report(report)
    if report.error:
        print_error(report.error)
    if report.recipes and form == "text":
        print_overview(report)
    sys.exit(exit_code)


def _explained(error: Exception) -> KilnError:
    if isinstance(error, KilnError):
        return error
    if isinstance(error, OSError) and error.errno:
        where = f"{error.filename}: " if error.filename else ""
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
            return InputError(f"{where}{error.strerror}")
        return MachineError(f"{where}{error.strerror}")
    return MachineError(
        f"unexpected {type(error).__name__}: {error}; run again with --debug for the traceback"
    )


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Sends standard output to standard error for the length of the block.

    Descriptor 1 is redirected too, since native libraries print to it whatever `sys.stdout` is.
    """
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
