"""Defines the commands `export` and `plan`."""

from typing import Any

import click

import modelkiln
from modelkiln.cli.options import recipe_options
from modelkiln.cli.publish import plain_http_option, signer_options
from modelkiln.cli.verb import verb

compute_option = click.option(
    "--compute",
    default="auto",
    metavar="auto|cpu|cuda|xpu|mps",
    help="Where torch runs the source and the solver. [default: a GPU, if there is one]",
)


@verb("export")
@click.argument("source", nargs=-1, required=True)
@recipe_options
@compute_option
@click.option("--publish", multiple=True, metavar="DEST", help="Publish there once proven.")
@click.option(
    "--public",
    is_flag=True,
    help="Allow places that others can read, even if the source is private or gated. "
    "A new Hub repo is public only with ?public=true.",
)
@click.option("--defer-smoke", is_flag=True, help="Leave the device's gates to `modelkiln smoke`.")
@click.option("--reuse/--no-reuse", default=True, help="Take earlier results from the cache.")
@click.option("--ray", metavar="ADDRESS", help="Run the targets on this Ray cluster.")
@click.option(
    "--exchange",
    metavar="FOLDER|s3://...",
    help="With --ray: a place that every node reaches. [default: a folder in --out]",
)
@plain_http_option
@signer_options
def export(**options: Any) -> "modelkiln.Report":
    """Convert a model, prove that it serves, and add it to a repository.

    SOURCE is a recipe file, a folder of recipes, a Hub id or URL, or a model folder. With several,
    a failure stops only its own.
    """
    return modelkiln.export(**options)


@verb("plan")
@click.argument("source")
@recipe_options
@compute_option
def plan(**options: Any) -> "modelkiln.Report":
    """Show the size, time, disk and memory that an export needs. Downloads no weights."""
    return modelkiln.plan(**options)
