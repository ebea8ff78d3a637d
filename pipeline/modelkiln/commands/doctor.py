"""`doctor` shows what this machine has to convert and serve with."""

import platform
import shutil
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from modelkiln.common.progress import SILENT, Progress
from modelkiln.formats import RUNTIMES
from modelkiln.reports.report import Report
from modelkiln.stages.cache import cache_dir
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines import require_library

_PACKAGES = (
    "modelkiln",
    "openvino",
    "openvino-genai",
    "optimum-intel",
    "nncf",
    "transformers",
    "torch",
    "llama-cpp-python",
)


class DoctorReport(Report):
    machine: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies it)


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def doctor(progress: Progress = SILENT) -> DoctorReport:
    """Reports versions, runtimes, devices, memory and free disk, in the report's `machine`."""
    versions = {"python": platform.python_version()} | {p: _installed(p) for p in _PACKAGES}
    lines = [f"{name:<18}{found or 'not installed'}" for name, found in versions.items()]
    runtimes: dict[str, Any] = {}
    with start_run(progress) as run:
        for format in RUNTIMES:
            try:
                require_library(format)
                describe, what = RUNTIMES[format].describe, f"the {format} runtime"
                runtimes[format] = run.job(describe, what, fresh=True, timeout=120)()
            except KilnError as error:
                runtimes[format] = {"error": str(error)}
            for key, value in runtimes[format].items():
                text = (
                    ", ".join(f"{k} ({v})" for k, v in value.items()) if key == "devices" else value
                )
                lines.append(f"{f'{format} {key}':<18}{text}")
    disks = {"here": Path.cwd(), "cache": cache_dir()}
    free = {name: shutil.disk_usage(path).free for name, path in disks.items()}
    memory, available = host_memory(), min(host_memory(), psutil.virtual_memory().available)
    lines.append(f"{'memory':<18}{format_size(available)} available of {format_size(memory)}")
    lines += [f"{f'disk ({n})':<18}{format_size(free[n])} free at {disks[n]}" for n in disks]
    machine = {"platform": platform.platform(), "versions": versions, "runtimes": runtimes}
    sizes = {"memory_bytes": memory, "available_bytes": available, "free_disk_bytes": free}
    return DoctorReport(machine=machine | sizes, lines=lines)
