"""`validate` and `smoke`."""

from typing import Any

import click

import modelkiln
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
