"""Runs modelkiln and its peers as users do, and watches what they take."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from modelkiln.formats.gguf.toolchain import converter_folder
from modelkiln.stages.cache import cache_dir
from modelkiln.stages.cache.pruning import TOOLCHAINS

STOCK_FILE = ("--effort=fast", "--set=gates.max_loop_rate=1", "--set=gates.max_unended_rate=1")
"""Runs every gate on the stock quantizer's file, and accepts that a small one loops."""

_SAMPLE_SECONDS = 0.25


def program(name: str) -> Path:
    return Path(sys.executable).with_name(name)


def timed(
    *command: object,
    env: dict[str, str] | None = None,
    watch: Callable[[int], None] | None = None,
    allowed: int = 0,
    log: Path | None = None,
) -> tuple[float, str]:
    """Seconds, and standard output. `watch` gets the process id again and again.

    Any exit status but 0 and `allowed` ends the benchmark. `log` gets all that it printed.
    """
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, words = time.perf_counter(), list(map(str, command))
        process = subprocess.Popen(
            words, env=os.environ | (env or {}), stdout=output, stderr=errors
        )
        while watch and process.poll() is None:
            watch(process.pid)
            time.sleep(_SAMPLE_SECONDS)
        failed, seconds = process.wait(), time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        printed, progress = output.read(), errors.read()
    if log:
        log.write_text(progress + printed)
    if failed not in (0, allowed):
        sys.exit(f"{' '.join(words)} failed:\n{progress[-3000:]}")
    return seconds, printed


class Steal:
    """The share of CPU time that a virtual machine's host has withheld, which spoils a timing."""

    def __init__(self) -> None:
        self._start = psutil.cpu_times()

    def __str__(self) -> str:
        now = psutil.cpu_times()
        stolen = getattr(now, "steal", 0) - getattr(self._start, "steal", 0)
        return f"{stolen / (sum(now) - sum(self._start)):.0%}"


class Machine:
    """A cache that holds the toolchains and nothing else, and an empty repository."""

    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        self.folder = folder
        converter_folder()
        (folder / "cache").mkdir(parents=True)
        for name in TOOLCHAINS:
            (cache_dir() / name).mkdir(exist_ok=True)
            (folder / "cache" / name).symlink_to(cache_dir() / name)

    def command(self, verb: str, *arguments: object, **options: Any) -> tuple[float, str]:
        """Returns a command's seconds and its output. `options` are those of `timed`."""
        command = program("modelkiln"), verb, *arguments, "--out", self.folder / "models"
        return timed(*command, env={"MODELKILN_CACHE": str(self.folder / "cache")}, **options)

    def report(self, verb: str, *arguments: object, **options: Any) -> tuple[float, dict]:
        seconds, output = self.command(verb, *arguments, "--json", **options)
        return seconds, json.loads(output)

    def run(self, verb: str, *arguments: object, **options: Any) -> tuple[float, dict]:
        """Returns a command's seconds, and the report of its first artifact."""
        seconds, report = self.report(verb, *arguments, **options)
        return seconds, report["artifacts"][0]


def memory_of(pid: int) -> Counter[str]:
    """Sums each size of Linux's `smaps_rollup` over a process and its descendants, in bytes."""
    sizes = Counter()
    with suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(OSError):
                text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                sizes.update({k: 1024 * int(n) for k, n in re.findall(r"(\w+): +(\d+)", text)})
    return sizes


@dataclass
class Peaks:
    """Linux only. Memory is the sum of proportional set sizes: mapped files count, once."""

    folder: Path
    memory: int = 0
    unmapped: int = 0
    """Without mapped files."""
    disk: int = 0

    def __call__(self, pid: int) -> None:
        sizes, disk = memory_of(pid), 0
        for folder, _, names in os.walk(self.folder):
            with suppress(OSError):
                disk += sum(Path(folder, name).lstat().st_size for name in names)
        self.memory, self.disk = max(self.memory, sizes["Pss"]), max(self.disk, disk)
        self.unmapped = max(self.unmapped, sizes["Pss_Anon"])
