"""Lists each format's rules for a target's keys, which are all that a recipe needs of it."""

from collections.abc import Callable
from typing import NamedTuple

from modelkiln.recipe import gguf, openvino
from modelkiln.recipe.accuracy import Rung
from modelkiln.recipe.errors import OptionError
from modelkiln.recipe.keys import LADDER, TargetKeys
from modelkiln_serve.model.settings import Format


class TargetRules(NamedTuple):
    own_keys: tuple[str, ...]
    quant_named: Callable[[str], str | None]
    settle: Callable[[TargetKeys], None]
    """Raises OptionError for what the format cannot honour, and normalises `quant`."""
    ladder: Callable[[TargetKeys, bool], list[Rung]]
    """Gives the rungs for a decoder, or else an encoder, in the order in which they are made.

    The first that passes answers to the plain name, so the usual size comes first.
    """


TARGET_RULES: dict[Format, TargetRules] = {
    "openvino": TargetRules(
        openvino.OWN_KEYS, openvino.quant_named, openvino.settle, openvino.ladder
    ),
    "gguf": TargetRules(gguf.OWN_KEYS, gguf.quant_named, gguf.settle, gguf.ladder),
}
_SET_BY_RUNGS = ("variant", "group_size", "ratio")


def format_of_quant(quant: str) -> Format | None:
    """Returns the format that has a quant of this name, if exactly one does."""
    owners = [name for name, rules in TARGET_RULES.items() if rules.quant_named(quant)]
    return owners[0] if len(owners) == 1 else None


def settle_target(target: TargetKeys) -> None:
    for name, rules in TARGET_RULES.items():
        for key in rules.own_keys:
            if name != target.format and getattr(target, key) is not None:
                article = "an" if name[0] in "aeiou" else "a"
                raise OptionError(key, f"only {article} {name} target has this key")
    if target.quant.lower() != LADDER:
        TARGET_RULES[target.format].settle(target)
        return
    for key in _SET_BY_RUNGS:
        if getattr(target, key) is not None:
            raise OptionError(key, "each rung of a ladder has its own; leave this unset")
    # A ladder takes the keys that the format's default quant takes, which is its first rung.
    target.quant = ""
    TARGET_RULES[target.format].settle(target)
    target.quant = LADDER
