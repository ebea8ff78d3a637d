"""Checks a GGUF target's keys, and lists the rungs of its ladder."""

import re

from modelkiln.common.gguf_types import ALIASES, FILE_TYPES, FLOAT_TYPES, bits_of
from modelkiln.recipe.accuracy import (
    FULL_BITS,
    Rung,
    check_budget_keys,
    check_calibration_is_used,
    settle_effort,
)
from modelkiln.recipe.errors import OptionError, nearest
from modelkiln.recipe.keys import AUTO, LADDER, TargetKeys

DEFAULT_QUANT = "Q4_K_M"
OWN_KEYS = ("pre_tokenizer", "imatrix", "save_imatrix", "split_size")
_LADDER = (DEFAULT_QUANT, "Q5_K_M", "Q6_K", "Q8_0", "Q3_K_M")
_ENCODER_LADDER = ("Q8_0", "F16")


def ladder(target: TargetKeys, is_decoder: bool) -> list[Rung]:
    quants = _LADDER if is_decoder else _ENCODER_LADDER
    return [Rung(bits_of(FILE_TYPES[quant].main), {"quant": quant}) for quant in quants]


def quant_named(text: str) -> str | None:
    label = text.strip().upper()
    return label if label in FILE_TYPES else ALIASES.get(label)


def settle(target: TargetKeys) -> None:
    quant = AUTO if target.quant.lower() == AUTO else quant_named(target.quant or DEFAULT_QUANT)
    if not quant:
        remedy = nearest(target.quant, [*FILE_TYPES, AUTO, LADDER])
        raise OptionError("quant", f"{target.quant!r} is not a GGUF type; {remedy}")
    if not re.fullmatch(r"CPU|GPU(\.\d{1,3})?", target.device):
        raise OptionError("device", f"GGUF runs on CPU, GPU or GPU.<n>, not {target.device!r}")

    target.quant = quant
    check_budget_keys(target)
    settle_effort(target, ("imatrix", "save_imatrix"))
    _check_accuracy_keys(target)


def computes_imatrix(target: TargetKeys) -> bool:
    if target.imatrix is not None or target.save_imatrix or target.quant == AUTO:
        return target.imatrix is True or bool(target.save_imatrix)
    return FILE_TYPES[target.quant].needs_imatrix


def _check_accuracy_keys(target: TargetKeys) -> None:
    quant, best = target.quant, target.effort == "best"
    asked = {"effort": best, "imatrix": target.imatrix, "save_imatrix": target.save_imatrix}
    for key, value in asked.items():
        if value and quant in FLOAT_TYPES:
            raise OptionError(key, f"{quant} is not quantized, so this would do nothing")
    if target.save_imatrix and target.imatrix not in (None, True):
        raise OptionError("save_imatrix", "only a computed matrix is saved; leave `imatrix` unset")
    if target.imatrix is False and quant != AUTO and FILE_TYPES[quant].needs_imatrix:
        raise OptionError("imatrix", f"{quant} needs an importance matrix; leave this unset")
    users = "`effort: best` or `imatrix: true`"
    may = target.effort == "auto" and bits_of(FILE_TYPES[quant].main) < FULL_BITS
    check_calibration_is_used(target, best or may or computes_imatrix(target), users)
