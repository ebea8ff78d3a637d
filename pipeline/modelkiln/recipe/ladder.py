"""Makes the targets that `quant: ladder` stands for."""

from modelkiln.recipe.formats import TARGET_RULES
from modelkiln.recipe.model import Target
from modelkiln_serve.common.errors import InputError

# Only a rung under 8 bits has a use for these, and only one under 16 for the second pair.
_CALIBRATING_KEYS = ("calibration", "imatrix", "save_imatrix", "awq", "scale_estimation")
_QUANTIZING_KEYS = ("effort", "symmetric")


def rungs_of(ladder: Target, is_decoder: bool) -> list[Target]:
    """Returns a target for each rung, with those of the ladder's keys that it has a use for."""
    rules, rungs = TARGET_RULES[ladder.format], []
    written = {key: getattr(ladder, key) for key in ladder.model_fields_set - {"default"}}
    untaken = {key for key in _CALIBRATING_KEYS if written.get(key)}
    for rung in rules.ladder(ladder, is_decoder):
        unused = {*_CALIBRATING_KEYS} if rung.bits >= 8 else set()
        if rung.bits >= 16:
            unused |= {*_QUANTIZING_KEYS}
        elif ladder.effort == "best":
            unused.discard("calibration")
        keys = {key: value for key, value in written.items() if key not in unused} | rung.keys
        if "variant" in rung.keys:
            keys["variant"] += ladder.device_suffix
        untaken -= keys.keys()
        rungs.append(Target.model_validate(keys))
    if untaken:
        raise InputError(
            f"an encoder's ladder has 8 and 16 bits, so nothing would use {min(untaken)}; "
            "leave it out"
        )
    return rungs
