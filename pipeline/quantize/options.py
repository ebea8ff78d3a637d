"""Checks of a target's accuracy keys that both formats make."""

from typing import TYPE_CHECKING

from pipeline.quantize.inputs import AUTO
from pipeline.recipe.errors import OptionError
from pipeline.source.reference import Blueprint
from serve.errors import InputError

if TYPE_CHECKING:
    from pipeline.recipe.model import Target


def check_budget_keys(target: "Target") -> None:
    """Settles the effort of `auto`."""
    if target.quant != AUTO:
        for key in ("max_size", "max_kl"):
            if getattr(target, key) is not None:
                hint = "; the limit of the quality gate is gates.max_kl" * (key == "max_kl")
                raise OptionError(key, f"a budget needs `quant: auto`{hint}")
    elif "effort" in target.model_fields_set and target.effort != "best":
        raise OptionError("effort", "`quant: auto` always works at `best`; leave this unset")
    else:
        target.effort = "best"


def check_calibration_is_used(target: "Target", used: bool, users: str) -> None:
    if not used and target.calibration != type(target.calibration)():
        raise OptionError("calibration", f"nothing would use it; set {users}")


def check_model_calibrates(blueprint: Blueprint, calibrates: bool) -> None:
    """`effort: best` alone is no such demand: it falls back to the stock quantizer, and says so."""
    if calibrates and not blueprint.is_text_decoder:
        raise InputError(
            f"this target needs calibration, which takes text decoders only, not a model for "
            f"{blueprint.task}; choose a plain quant"
        )
