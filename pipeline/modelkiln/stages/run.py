"""One command's run: its log, jobs and cached stages, and the report kept if it fails."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
)

from modelkiln.common.progress import Advance, Progress
from modelkiln.reports.report import Report
from modelkiln.stages.cache import cache_dir, cached_folder, find_entry, key_of
from modelkiln.stages.cache.pruning import RUNS, forget_runs, in_use_by
from modelkiln.stages.cache.unfinished import Unfinished
from modelkiln.stages.children import JobRunner
from modelkiln_serve.common.errors import InputError, KilnError, MachineError

A = TypeVar("A")
P = ParamSpec("P")
ComputeChoice = Literal["auto", "cpu", "cuda", "xpu", "mps"]
_KEPT_RUNS = 200


class Stage(NamedTuple, Generic[A]):
    """A stage's folder in the cache, and whether it was there already."""

    folder: Path
    hit: bool
    result: A | None
    """What `fill` returned, if it ran."""


class JobOptions(TypedDict, total=False):
    paths: Sequence[Path]
    fresh: bool
    timeout: float


@dataclass(frozen=True)
class Run:
    """What every step of a command needs: the cache, child processes and progress reports."""

    folder: Path
    job_runner: JobRunner
    progress: Progress
    unfinished: Unfinished
    reuse_after: float = 0
    """Results older than this are made again."""
    compute: ComputeChoice = "auto"
    """Where torch runs the source and the solver."""

    def step(self, label: str) -> AbstractContextManager[Advance]:
        return self.progress.stage(label)

    def stage(self, kind: str, inputs: object, fill: Callable[[Path], A]) -> Stage[A]:
        """Returns the cached folder for these inputs, which `fill` makes if there is none.

        The folder is shared with other runs, so it must not be changed afterwards.
        """
        results: list[A] = []
        folder = cached_folder(
            kind, key_of(inputs, kind), lambda new: results.append(fill(new)), self.reuse_after
        )
        return Stage(folder, not results, next(iter(results), None))

    def lookup(self, kind: str, inputs: object) -> Path | None:
        """Returns a stage's folder if it is in the cache, and otherwise None."""
        return find_entry(kind, key_of(inputs, kind), self.reuse_after)

    def cached_json(self, inputs: object, ask: Callable[[], Any]) -> Any:
        """Returns the small JSON value that `ask` gives, calling it only if none is cached."""

        def fill(folder: Path) -> None:
            (folder / "json").write_text(json.dumps(ask()))

        # Two callers may well have equal inputs, so the key names the asking module too.
        question = ask.__module__, inputs
        return json.loads((self.stage("answers", question, fill).folder / "json").read_text())

    def job(
        self,
        function: Callable[P, A],
        what: str,
        label: str | None = None,
        advance: Advance | None = None,
        **options: Unpack[JobOptions],
    ) -> Callable[P, A]:
        """Wraps `function` so that calling it runs it in a child process.

        `what` names it in errors, and `label` in progress. `JobRunner.run` explains the options.
        """

        def call(*args: P.args, **kwargs: P.kwargs) -> A:
            job = partial(function, *args, **kwargs)
            with ExitStack() as current:

                def begin(text: str) -> Advance:
                    current.close()
                    return current.enter_context(self.step(text))

                moved = begin(label) if label else advance
                return self.job_runner.run(job, what, advance=moved, begin=begin, **options)

        return call


def compute_choice(text: str) -> ComputeChoice:
    choices: tuple[ComputeChoice, ...] = get_args(ComputeChoice)
    if found := next((each for each in choices if each == text.strip().lower()), None):
        return found
    raise InputError(f"--compute takes {', '.join(choices)}, not {text!r}")


@contextmanager
def start_run(
    progress: Progress, reuse: bool = True, compute: ComputeChoice = "auto"
) -> Iterator[Run]:
    """Starts a run, whose folder is deleted afterwards unless it fails with a log or a report."""
    area = cache_dir() / RUNS
    try:
        area.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=area))
    except OSError as error:
        raise MachineError(
            f"cannot write to the cache {area.parent}: {error.strerror}; set MODELKILN_CACHE"
        ) from error
    forget_runs(sorted(area.iterdir())[:-_KEPT_RUNS])
    job_runner = JobRunner(folder / "log.txt")
    try:
        with in_use_by(folder) as started, Unfinished(folder, resume=reuse) as unfinished:
            yield Run(folder, job_runner, progress, unfinished, 0 if reuse else started, compute)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        remedy = "check the disk's free space and permissions, and run it again"
        raise MachineError(f"{where}{error.strerror or error}; {remedy}") from error
    except KilnError as error:
        if error.report or job_runner.log.stat().st_size:
            report = error.report or Report(ok=False, error=str(error))
            with suppress(OSError):
                (folder / "report.json").write_bytes(report.model_dump_json(indent=1).encode())
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
