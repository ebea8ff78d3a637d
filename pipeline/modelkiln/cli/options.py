"""Defines the options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)


def _pairs(context: click.Context, _: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values:
        if "=" not in value.strip("="):
            raise click.BadParameter(f"write KEY=VALUE, not {value!r}", context)
        key, text = value.split("=", 1)
        key = key.strip().lower().replace("-", "_")
        if pairs.setdefault(key, text) != text:
            raise click.BadParameter(f"{key} is set twice; give it one value or one list", context)
    return pairs


def settings_option(meaning: str) -> Callable[[Function], Function]:
    return click.option(
        "--set", "settings", multiple=True, metavar="KEY=VALUE", callback=_pairs, help=meaning
    )


def recipe_options(function: Function) -> Function:
    for option in (
        settings_option("Any other recipe key, such as serve.context=2048."),
        click.option(
            "--out", type=PATH, default="models", help="The repository. [default: models]"
        ),
        click.option("--name", help='What clients send as "model". [default: the source\'s]'),
        click.option("--effort", metavar="auto|fast|best", help="[default: auto]"),
        click.option("--device", help="The device that must serve it. [default: CPU]"),
        click.option(
            "--quant",
            multiple=True,
            help="Several, repeated or with commas, make a target each; `ladder` makes the "
            "format's usual sizes. "
            "[default: int4, or Q4_K_M for GGUF]",
        ),
        click.option("--format", metavar="openvino|gguf", help="[default: openvino]"),
    ):
        function = option(function)
    return function
