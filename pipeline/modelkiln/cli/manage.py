"""`list`, `remove`, `cache`, `doctor` and `prefetch`."""

from pathlib import Path
from typing import Any

import click

import modelkiln
from modelkiln.cli.options import PATH
from modelkiln.cli.verb import verb
from modelkiln.common.progress import Progress


@verb("list")
@click.argument("path", type=PATH, default="models")
def list_artifacts(path: Path, progress: Progress) -> "modelkiln.Report":
    """Show the artifacts of a repository, with their recorded gate results."""
    return modelkiln.list_artifacts(path)


@verb("remove")
@click.argument("path", type=PATH)
@click.argument("name")
def remove(path: Path, name: str, progress: Progress) -> "modelkiln.Report":
    """Take the artifact NAME (name:variant) out of a repository and its configs."""
    return modelkiln.remove(path, name)


@verb("cache")
@click.option("--prune", is_flag=True, help="Remove results and logs that are not in use.")
@click.option("--max-size", metavar="SIZE", help="With --prune: keep the newest that fit in this.")
@click.option("--older-than", type=float, metavar="DAYS", help="With --prune: unused for so long.")
@click.option("--toolchains", is_flag=True, help="With --prune: the downloaded converters too.")
def cache(progress: Progress, **options: Any) -> "modelkiln.Report":
    """Show what the cache holds, or prune it."""
    return modelkiln.cache(**options)


@verb("doctor")
def doctor(progress: Progress) -> "modelkiln.Report":
    """Show versions, devices, CPU features, and free disk and memory."""
    return modelkiln.doctor(progress=progress)


@verb("prefetch")
def prefetch(progress: Progress) -> "modelkiln.Report":
    """Get the converters into the cache now, for a machine that will be offline."""
    return modelkiln.prefetch(progress=progress)
