"""The tasks that a node runs: `export --defer-smoke` and `smoke`, with files in the exchange."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from platform import node

from modelkiln.cluster.exchange import Exchange, Listing
from modelkiln.common.progress import SILENT
from modelkiln.flow.export import export_recipe
from modelkiln.flow.preflight import ExportOptions
from modelkiln.flow.smoke import smoke_path
from modelkiln.gates.find_models import CheckOptions
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import ArtifactReport
from modelkiln.stages.children.client import stop_idle_hosts
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import KilnError, MachineError


@dataclass(frozen=True)
class TaskArgs:
    recipe: Recipe
    """A recipe with one target and no relative paths."""
    exchange: Exchange
    reuse: bool
    version: str


@dataclass(frozen=True)
class TaskResult:
    """A task's files and report, or its error.

    An error is returned and not raised, so that Ray retries only a task whose worker was lost.
    """

    listing: Listing | None = None
    report: ArtifactReport | None = None
    error: KilnError | None = None


def build(args: TaskArgs) -> TaskResult:
    def work(folder: Path) -> ArtifactReport:
        export = ExportOptions(folder, defer_smoke=True, reuse=args.reuse, compute="cpu")
        return export_recipe(args.recipe, export).artifacts[0]

    return _carry_out(args, work)


def prove(args: TaskArgs, built: TaskResult) -> TaskResult:
    def work(folder: Path) -> ArtifactReport:
        assert built.listing and built.report
        args.exchange.get(built.listing, folder)
        # A manifest never records a command or a benchmark, so pass the recipe's again.
        gates = args.recipe.targets[0].gates
        again = {"gates.server_command": gates.server_command}
        again |= {"gates.benchmarks": gates.benchmarks} if gates.benchmarks else {}
        report = smoke_path(folder, CheckOptions(settings=again), reuse=args.reuse).artifacts[0]
        report.reused = sorted({*built.report.reused, *report.reused})
        return report

    return built if built.error else _carry_out(args, work)


def _carry_out(args: TaskArgs, work: Callable[[Path], ArtifactReport]) -> TaskResult:
    try:
        if (own := version("modelkiln")) != args.version:
            raise MachineError(f"it has modelkiln {own}, and the driver {args.version}")
        args.exchange.check_shared()
        with start_run(SILENT) as run, tempfile.TemporaryDirectory(dir=run.folder) as folder:
            report = work(Path(folder))
            assert report.path
            return TaskResult(args.exchange.put(report.path), report)
    except KilnError as error:
        reports = error.report.artifacts if error.report else []
        placed = type(error)(f"on the node {node()}: {error}")
        return TaskResult(report=next(iter(reports), None), error=placed)
    finally:
        # Ray counts the task's memory as free once it returns, so our idle children must not hold
        # any.
        stop_idle_hosts()
