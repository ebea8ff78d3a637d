"""Changes a model's config one setting at a time, without knowing what any setting means."""

import copy
import re
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

# These cannot change the logits of a text, and trying one takes a pass through the source.
_INERT = re.compile(
    r"dropout|pdrop|token_id|initializer|aux_loss|jitter|use_cache|_tp$|^_|version"
    r"|^model_type$|^auto_map$|^(vision|audio)_config$"
)
# These differ from the family's default in every model, so they are no sign of anything.
_SIZES = re.compile(r"^(vocab_size|hidden_size|num_hidden_layers|.*intermediate_size)$")

KeyPath = tuple[str, ...]


class Variation(NamedTuple):
    key: str
    """The setting's dotted path, such as `rope_parameters.factor`."""
    was: Any
    config: Any


def settings_of(config: Any) -> dict[KeyPath, Any]:
    """Returns the settings that may change the logits, by their place in the config."""
    common = PreTrainedConfig().to_dict().keys() - {"tie_word_embeddings"}

    def leaves(part: dict[str, Any], above: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
        for key, value in part.items():
            if key in common or _INERT.search(key) or _SIZES.match(key):
                continue
            if isinstance(value, dict):
                yield from leaves(value, (*above, key))
            else:
                yield (*above, key), value

    return dict(leaves(config.to_dict(), ()))


def changed(config: Any, path: KeyPath, value: Any) -> Variation | None:
    """Returns the config with one setting changed, or None if that is invalid or changes nothing.

    A `value` of `...` stands for the setting's default.
    """
    document = copy.deepcopy(original := config.to_dict())
    part = reduce(getitem, path[:-1], document)
    was = part.pop(path[-1], None)
    part.update({} if value is ... else {path[-1]: value})
    try:
        other = type(config).from_dict(document)
    except Exception:  # Each config class validates in its own way.
        return None
    return Variation(".".join(path), was, other) if other.to_dict() != original else None


def resets(config: Any) -> list[Variation]:
    """Puts each setting that differs from the family's default back to that."""
    tried = (
        changed(config, path, "default" if path[-1] == "rope_type" else ...)
        for path in settings_of(config)
    )
    return list(filter(None, tried))


def nudges(config: Any) -> list[Variation]:
    """Flips each switch, and then halves each number."""
    settings = settings_of(config).items()
    flipped = [(path, not value) for path, value in settings if isinstance(value, bool)]
    halved = [
        (path, value / 2 if isinstance(value, float) else value // 2)
        for path, value in settings
        if type(value) is float or (type(value) is int and value > 1)
    ]
    return list(filter(None, (changed(config, *each) for each in flipped + halved)))
