"""Defines the command `serve`."""

from typing import Any

import click
from click.core import ParameterSource

import modelkiln
from modelkiln.cli.options import PATH, settings_option
from modelkiln.cli.verb import verb
from modelkiln_serve.common.errors import InputError


@verb("serve")
@click.argument("path", type=PATH)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True)
@click.option("--name", help="Serve a single model under this name, or pick one of several.")
@click.option("--device", help="[default: the one it was proven on, or CPU]")
@settings_option("A serve key, such as serve.context=2048 or serve.max_queue=32.")
def serve(progress: object, **options: Any) -> "modelkiln.Report":
    """Serve a repository, an artifact, or any tool's GGUF or IR, with the OpenAI API."""
    for key in ("host", "port"):
        source = click.get_current_context().get_parameter_source(key)
        flag, setting = str(options[key]), options["settings"].get(f"serve.{key}")
        if source is ParameterSource.COMMANDLINE and setting not in (None, flag):
            raise InputError(f"--{key} and --set serve.{key}= differ; give one of them")
    modelkiln.serve(**options)
    return modelkiln.Report()
