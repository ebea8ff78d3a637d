"""`serve` runs the server in this process."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from modelkiln.recipe.errors import nearest, validated
from modelkiln.repository.store import Repository
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.catalog import Catalog, catalog_reader
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.server import run


def serve(
    path: str | PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Serves until SIGTERM or Ctrl-C. `settings` takes keys such as "serve.context"."""
    model: dict[str, Any] = {}
    server: dict[str, Any] = {"host": host, "port": port}
    keys = [f"serve.{key}" for key in (*ServeOptions.model_fields, *ServerOptions.model_fields)]
    for dotted, value in (settings or {}).items():
        if dotted not in keys:
            raise InputError(f"--set {dotted}: unknown key; {nearest(dotted, keys)}")
        key = dotted.removeprefix("serve.")
        (model if key in ServeOptions.model_fields else server)[key] = value
    options, server_options = validated(ServeOptions, model), validated(ServerOptions, server)
    device = device and device.strip().upper()

    repository = Repository(Path(path))
    repository.recover()
    reader = catalog_reader(Path(path), name=name, options=options, device=device)

    def read() -> Catalog:
        repository.recover()
        return reader()

    run(read, server_options)
