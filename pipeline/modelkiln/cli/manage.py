"""Defines the commands that look after a repository, the cache and the machine."""

from pathlib import Path
from typing import Any

import click

import modelkiln
from modelkiln.cli.options import PATH
from modelkiln.cli.verb import verb
from modelkiln.common.progress import Progress


@verb("list")
@click.argument("path", type=PATH, default="models")
@click.option("--versions", is_flag=True, help="Show the kept versions too, in one table.")
def list_artifacts(progress: Progress, **options: Any) -> "modelkiln.Report":
    """Show the artifacts of a repository, with their recorded gate results."""
    return modelkiln.list_artifacts(**options)


@verb("compare")
@click.argument("first", metavar="A", type=PATH)
@click.argument("others", metavar="[B]...", nargs=-1)
@click.option("--cases", type=PATH, metavar="FILE", help="Serve each, and ask it these cases.")
def compare(first: Path, others: tuple[str, ...], **options: Any) -> "modelkiln.Report":
    """Put artifacts side by side.

    Give their folders, or a repository for all its variants. After a repository, one name gives
    that variant and its version before, and several names give those variants.
    """
    return modelkiln.compare(first, *others, **options)


@verb("recommend")
@click.argument("path", type=PATH, default="models")
@click.option(
    "--memory",
    metavar="SIZE",
    help="What the server may take, such as 8GB. [default: what this machine has]",
)
@click.option("--context", type=int, help="Tokens that a request must hold. [default: as proven]")
def recommend(progress: Progress, **options: Any) -> "modelkiln.Report":
    """Name the best proven variant that fits a memory budget, and say why."""
    return modelkiln.recommend(**options)


@verb("rollback")
@click.argument("path", type=PATH)
@click.argument("name")
@click.option("--to", type=int, help="A version from `list --versions`. Default: the last proven.")
def rollback(progress: Progress, **options: Any) -> "modelkiln.Report":
    """Put the version before back in the place of NAME (name:variant). A second one undoes it."""
    return modelkiln.rollback(**options)


@verb("keep")
@click.argument("path", type=PATH)
@click.argument("name")
@click.argument("count", type=int, required=False)
def keep(progress: Progress, **options: Any) -> "modelkiln.Report":
    """Show how many earlier versions of NAME are kept, or set it and delete those beyond COUNT."""
    return modelkiln.keep(**options)


@verb("remove")
@click.argument("path", type=PATH)
@click.argument("name")
@click.option("--versions", is_flag=True, help="Free only its kept versions.")
@click.option("--waiting", is_flag=True, help="Drop only the export that waits for `smoke`.")
def remove(progress: Progress, **options: Any) -> "modelkiln.Report":
    """Take the artifact NAME (name:variant) and its kept versions out of a repository."""
    return modelkiln.remove(**options)


@verb("repair")
@click.argument("path", type=PATH, default="models")
def repair(path: Path, progress: Progress) -> "modelkiln.Report":
    """Write a repository's serving configs again, from its manifests."""
    return modelkiln.repair(path)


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
