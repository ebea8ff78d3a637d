"""Checks of a target's accuracy keys that both formats make."""

from modelkiln.recipe.errors import OptionError
from modelkiln.recipe.keys import AUTO, TargetKeys

FULL_BITS = 8
"""From this many bits a weight, `effort: auto` has nothing to add to the stock quantizer."""


def check_budget_keys(target: TargetKeys) -> None:
    """Settles the effort of `quant: auto`."""
    if target.quant != AUTO:
        for key in ("max_size", "max_kl"):
            if getattr(target, key) is not None:
                hint = "; the limit of the quality gate is gates.max_kl" * (key == "max_kl")
                raise OptionError(key, f"a budget needs `quant: auto`{hint}")
    elif target.effort == "fast":
        raise OptionError("effort", "`quant: auto` always works at `best`; leave this unset")
    else:
        target.effort = "best"


def check_calibration_is_used(target: TargetKeys, used: bool, users: str) -> None:
    if not used and target.calibration != type(target.calibration)():
        raise OptionError("calibration", f"nothing would use it; set {users}")


def settle_effort(target: TargetKeys, methods: tuple[str, ...]) -> None:
    """A target that sets one of the stock quantizer's own methods gets exactly that."""
    if target.effort == "auto" and any(getattr(target, key) is not None for key in methods):
        target.effort = "fast"
