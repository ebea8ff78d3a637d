"""One command's run: its log and workers, and the report that is kept when it fails."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pipeline.cache import cache_dir
from pipeline.progress import Progress
from pipeline.report import Report
from pipeline.workers import Workers
from serve.errors import KilnError, MachineError

_KEPT_RUNS = 200


@dataclass(frozen=True)
class Run:
    folder: Path
    workers: Workers
    progress: Progress


@contextmanager
def start_run(progress: Progress) -> Iterator[Run]:
    """The run's folder is deleted unless it fails with something to show."""
    area = cache_dir() / "runs"
    try:
        area.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=area))
    except OSError as error:
        raise MachineError(
            f"cannot write to the cache {area.parent}: {error.strerror}; set MODELKILN_CACHE"
        ) from error
    for old in sorted(area.iterdir())[:-_KEPT_RUNS]:
        shutil.rmtree(old, ignore_errors=True)
    run = Run(folder, Workers(folder / "log.txt"), progress)
    try:
        yield run
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        remedy = "check the disk's free space and permissions, and run it again"
        raise MachineError(f"{where}{error.strerror or error}; {remedy}") from error
    except KilnError as error:
        if error.report or run.workers.log.stat().st_size:
            report = error.report or Report(ok=False, error=str(error))
            with suppress(OSError):
                (folder / "report.json").write_bytes(report.model_dump_json(indent=1).encode())
        else:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
