"""Defines the `modelkiln` command, and adds every verb to it."""

import io
import os
import sys

import click

from modelkiln.cli import checks, deploy, export, manage, publish, serve
from modelkiln_serve.common.hangups import noting_hangups
from modelkiln_serve.common.telemetry import TELEMETRY_OFF


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="modelkiln")
def main() -> None:
    """Turn a Hugging Face model into an OpenVINO IR or a GGUF that is proven to serve."""
    if (context := click.get_current_context()).invoked_subcommand == "serve":
        # Its imports take a while, and a reload that is asked for by then has nothing to do.
        context.with_resource(noting_hangups())
    os.environ.update(TELEMETRY_OFF)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks is shown escaped, as on standard error.
        sys.stdout.reconfigure(errors="backslashreplace")


for command in (
    export.export,
    export.plan,
    checks.validate,
    checks.smoke,
    checks.eval,
    serve.serve,
    publish.publish,
    publish.pull,
    deploy.deploy,
    manage.list_artifacts,
    manage.compare,
    manage.recommend,
    manage.rollback,
    manage.keep,
    manage.remove,
    manage.repair,
    manage.cache,
    manage.doctor,
    manage.prefetch,
):
    main.add_command(command)
