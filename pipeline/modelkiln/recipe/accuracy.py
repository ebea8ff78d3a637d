"""Checks the accuracy keys that both formats have, and names the one to change next."""

from typing import Any, NamedTuple

from modelkiln.recipe.errors import OptionError
from modelkiln.recipe.keys import AUTO, TargetKeys
from modelkiln_serve.model.settings import Format

FULL_BITS = 8
"""From this many bits a weight, `effort: auto` has nothing to add to the stock quantizer."""
# With fewer bits than this, calibrating does not bring a model back.
_FEWEST_SOUND_BITS = 3
_WIDER_QUANTS: dict[Format, dict[str, int]] = {
    "openvino": {"int8": 8},
    "gguf": {"Q4_K_M": 4, "Q6_K": 6, "Q8_0": 8},
}


class Rung(NamedTuple):
    """One size of a format's ladder."""

    bits: float
    keys: dict[str, Any]


def check_budget_keys(target: TargetKeys) -> None:
    """Refuses a budget without `quant: auto`, and sets the effort of that quant to `best`."""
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
    """Turns `effort: auto` into `fast` if the target sets one of the stock quantizer's methods."""
    if target.effort == "auto" and any(getattr(target, key) is not None for key in methods):
        target.effort = "fast"


def cheapest_remedy(target: TargetKeys, bits: float, can_calibrate: bool) -> str:
    """Names the setting that brings a file much closer to its source at the least cost.

    Calibrating cuts the KL to about a third and adds no bytes, so it comes before more bits.
    `effort: best` is never named, since it gains far less over `auto` than more bits do.
    """
    if target.quant == AUTO:
        size = "max_size or serve.memory" if target.serve.memory else "max_size"
        return f"Export with a {'smaller max_kl' if not target.max_size else f'larger {size}'}."
    wider = next((q for q, least in _WIDER_QUANTS[target.format].items() if least > bits), None)
    if not wider:
        return "Quantizing is an unlikely cause with so many bits; try the other --format."
    ours = ("awq", "scale_estimation", "imatrix", "save_imatrix")
    methods = " and ".join(key for key in ours if getattr(target, key) is not None)
    if can_calibrate and target.effort == "fast":
        change = "--effort auto (the default)" + f" and without {methods}" * bool(methods)
        if bits < _FEWEST_SOUND_BITS:
            return f"Export with --quant {wider} and {change}."
        return f"Export with {change}, which calibrates a file of the same size."
    if can_calibrate and target.calibration.max_time and bits >= _FEWEST_SOUND_BITS:
        return "Export without calibration.max_time, which calibrates a file of the same size."
    return f"Export with more bits: --quant {wider}."
