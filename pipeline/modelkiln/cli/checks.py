"""Defines the commands `validate`, `smoke` and `eval`."""

from typing import Any

import click

import modelkiln
from modelkiln.cli.export import compute_option
from modelkiln.cli.options import PATH, settings_option
from modelkiln.cli.publish import verifier_options
from modelkiln.cli.verb import verb

_SETTINGS = "A gates or serve key of a recipe, such as gates.max_kl=0.3."


@verb("validate")
@click.argument("path", type=PATH)
@click.option("--source", metavar="MODEL", help="Also compare with this Hub id, URL or folder.")
@click.option("--name", help="The name that clients will ask for.")
@click.option("--device", help="For another tool's model. [default: its config's, or CPU]")
@settings_option(_SETTINGS)
@verifier_options
def validate(**options: Any) -> "modelkiln.Report":
    """Run the static gates on a repository, an artifact, or any tool's GGUF or IR."""
    return modelkiln.validate(**options)


@verb("smoke")
@click.argument("path", type=PATH, required=False)
@click.option("--url", help="Probe this running server instead, and record nothing.")
@click.option("--name", help="The name that clients will ask for.")
@click.option("--device", help="For another tool's model. [default: its config's, or CPU]")
@settings_option(_SETTINGS)
def smoke(**options: Any) -> "modelkiln.Report":
    """Serve a model on its device, run the deferred gates too, and record the results."""
    return modelkiln.smoke(**options)


@verb("eval")
@click.argument("path", type=PATH)
@click.option(
    "--source", metavar="MODEL", help="A Hub id, URL, folder or recipe. [default: the manifest's]"
)
@click.option(
    "--tasks",
    multiple=True,
    help="Repeated or with commas: tools, json, format, arithmetic, recall, languages; or "
    "lm-evaluation-harness's task names, task files or folders. [default: those six]",
)
@click.option(
    "--limit",
    type=int,
    metavar="N",
    help="Items for each task. [default: 50 of a built-in one, and all of any other]",
)
@click.option("--seed", type=int, default=0, metavar="N", help="Draws the items. [default: 0]")
@click.option("--name", help="Only the model that has this name.")
@click.option("--device", help="For another tool's model. [default: its config's, or CPU]")
@compute_option
@settings_option("gates.min_recovery, a source key, or a serve key for another tool's model.")
def eval(**options: Any) -> "modelkiln.Report":
    """Score any artifact, GGUF or IR on tasks, beside its source. Records nothing."""
    return modelkiln.eval(**options)
