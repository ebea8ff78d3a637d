"""Runs the server as `python -m modelkiln_serve PATH`, which is how the gates start it."""

import argparse
import os
import sys
import threading
from pathlib import Path

from pydantic import ValidationError

from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.catalog import catalog_reader
from modelkiln_serve.common.errors import InputError, KilnError
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.server import run


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m modelkiln_serve", description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--port-file", type=Path, help="gets the port once it is bound")
    parser.add_argument("--exit-with-parent", action="store_true", help="end when stdin closes")
    parser.add_argument("--device")
    parser.add_argument("--name")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    return parser.parse_args()


def _options(arguments: argparse.Namespace) -> tuple[ServeOptions, ServerOptions]:
    """Sorts the `--set` values into the models' options and the server's, and validates them."""
    server: dict[str, object] = {"port": arguments.port}
    if arguments.exit_with_parent:
        # The parent is the only client, and a key in the environment is for another server.
        server["api_key"] = None
    model: dict[str, object] = {}
    for setting in arguments.settings:
        key, _, value = setting.partition("=")
        target = model if key in ServeOptions.model_fields else server
        target[key] = int(value) if value.isdecimal() and key != "api_key" else value
    try:
        return ServeOptions.model_validate(model), ServerOptions.model_validate(server)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg']}") from error


def _exit_when_stdin_closes() -> None:
    while os.read(0, 4096):
        pass
    os._exit(0)


def main() -> int:
    arguments = _parse_arguments()
    if arguments.exit_with_parent:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()

    def write_port(port: int) -> None:
        if path := arguments.port_file:
            partial = path.with_name(f"{path.name}.partial")
            partial.write_text(str(port), encoding="ascii")
            partial.replace(path)

    try:
        model, server = _options(arguments)
        choices = {"name": arguments.name, "options": model, "device": arguments.device}
        run(catalog_reader(arguments.path, **choices), server, on_listening=write_port)
    except KilnError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
