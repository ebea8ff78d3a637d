"""A model card's front matter, and the licence that it states."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError


def split_card(text: str) -> tuple[dict[str, Any], str]:
    """Its keys and its body. Front matter that cannot be read is a part of the body."""
    from huggingface_hub import RepoCard

    if text.lstrip().startswith("---"):
        with suppress(Exception):  # PyYAML's errors, and the card's own.
            card: Any = RepoCard(text)
            return card.data.to_dict(), card.text
    return {}, text


def read_card(folder: Path) -> dict[str, Any]:
    try:
        return split_card(read_text(folder / "README.md"))[0]
    except InputError:
        return {}


def read_licence(folder: Path) -> dict[str, str]:
    """The keys `license`, `license_name` and `license_link`, where the card has them."""
    card = read_card(folder)
    values = {key: card.get(key) for key in ("license", "license_name", "license_link")}
    first = {key: v[0] if isinstance(v, list) and v else v for key, v in values.items()}
    return {key: value for key, value in first.items() if isinstance(value, str)}
