"""`prefetch` downloads the converters into the cache ahead of time."""

from modelkiln.common.progress import SILENT, Progress
from modelkiln.formats import BACKENDS
from modelkiln.reports.report import Report
from modelkiln.stages.cache import cache_dir
from modelkiln.stages.run import start_run
from modelkiln.stages.transformers_versions import PINNED, module_paths
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.engines import require_library


def prefetch(progress: Progress = SILENT) -> Report:
    """Gets every toolchain into the cache, for a machine that will have no network."""
    with start_run(progress) as run:
        with run.step("Getting the other versions of transformers"):
            for release in PINNED:
                module_paths(release)
        for format in BACKENDS:
            try:
                require_library(format)
            except KilnError as error:
                progress.note(f"Skipping {format}: {error}")
            else:
                BACKENDS[format].prefetch(run)
    return Report(lines=[f"The toolchains are in {cache_dir()}"])
