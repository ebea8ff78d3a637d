"""The output formats. Outside this package, nothing asks which one it has."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, cast, get_args

from serve.settings import Format

if TYPE_CHECKING:
    from pipeline.formats.base import Backend

FORMATS: tuple[Format, ...] = get_args(Format)


@cache
def get_format(name: Format) -> "Backend":
    return cast("Backend", import_module(f"pipeline.formats.{name}.backend").BACKEND)


def format_of_quant(quant: str) -> Format | None:
    """The one format that has a quant of this name."""
    owners = [name for name in FORMATS if get_format(name).quant_named(quant)]
    return owners[0] if len(owners) == 1 else None
