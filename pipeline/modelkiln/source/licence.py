"""The source's licence, as its card states it."""

import re
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError

_FRONT_MATTER = re.compile(r"\s*---\n(.{0,200000}?)\n---", re.DOTALL)


def read_licence(folder: Path) -> dict[str, str]:
    """The keys `license`, `license_name` and `license_link`, where the card has them."""
    try:
        match = _FRONT_MATTER.match(read_text(folder / "README.md"))
        card = YAML(typ="safe", pure=True).load(match[1]) if match else None
    except (InputError, YAMLError, RecursionError, ValueError):
        return {}
    if not isinstance(card, dict):
        return {}
    values = {key: card.get(key) for key in ("license", "license_name", "license_link")}
    first = {key: v[0] if isinstance(v, list) and v else v for key, v in values.items()}
    return {key: value for key, value in first.items() if isinstance(value, str)}
