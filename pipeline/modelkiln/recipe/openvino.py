"""Checks an OpenVINO target's keys, and lists the rungs of its ladder."""

import re

from modelkiln.recipe.accuracy import (
    FULL_BITS,
    Rung,
    check_budget_keys,
    check_calibration_is_used,
    settle_effort,
)
from modelkiln.recipe.errors import OptionError, nearest
from modelkiln.recipe.keys import AUTO, LADDER, TargetKeys

QUANTS = {"int4": 4.5, "int8": 8.0, "fp16": 16.0}
WHOLE_ROW = -1
NPU_GROUP_SIZES = (128, WHOLE_ROW)
_ONE_DEVICE = r"(CPU|NPU|GPU(\.\d{1,3})?)"
_DEVICE = re.compile(rf"{_ONE_DEVICE}|AUTO|(AUTO|HETERO):{_ONE_DEVICE}(,{_ONE_DEVICE})*")
_KEYS = {"group_size": ("int4", AUTO), "ratio": ("int4",), "symmetric": ("int4", "int8", AUTO)}
_KEYS |= {"awq": ("int4",), "scale_estimation": ("int4",)}
OWN_KEYS = tuple(_KEYS)
_BETWEEN_4_AND_8_BITS = (
    Rung(4.6, {"quant": "int4", "group_size": 32, "variant": "int4-g32"}),
    Rung(6.3, {"quant": "int4", "group_size": 32, "ratio": 0.5, "variant": "int4-mixed"}),
)


def ladder(target: TargetKeys, is_decoder: bool) -> list[Rung]:
    int4, int8, fp16 = (Rung(bits, {"quant": quant}) for quant, bits in QUANTS.items())
    if not is_decoder:
        return [int8, fp16]
    # An NPU takes neither small groups nor a mix.
    return [int4, *(() if target.on_npu else _BETWEEN_4_AND_8_BITS), int8]


def quant_named(text: str) -> str | None:
    return label if (label := text.strip().lower()) in QUANTS else None


def settle(target: TargetKeys) -> None:
    quant = (target.quant or "int4").lower()
    if quant not in (*QUANTS, AUTO):
        remedy = nearest(quant, [*QUANTS, AUTO, LADDER])
        raise OptionError("quant", f"{target.quant!r} is not an OpenVINO precision; {remedy}")
    if not _DEVICE.fullmatch(target.device):
        forms = "CPU, GPU, GPU.<n>, NPU, AUTO, AUTO:<list> or HETERO:<list>"
        raise OptionError("device", f"{target.device!r} is not an OpenVINO device; use {forms}")

    for key, quants in _KEYS.items():
        if getattr(target, key) is not None and quant not in quants:
            raise OptionError(key, f"{quant} has no such setting")
    size = target.group_size
    if size is not None and size != WHOLE_ROW and (size < 16 or size % 16):
        raise OptionError("group_size", "must be a multiple of 16, or -1 for a whole row")
    target.quant = quant
    check_budget_keys(target)
    settle_effort(target, ("awq", "scale_estimation"))
    _check_accuracy_keys(target)
    if target.on_npu:
        _check_for_npu(target)


def _check_accuracy_keys(target: TargetKeys) -> None:
    best = target.effort == "best"
    methods = [key for key in ("awq", "scale_estimation") if getattr(target, key)]
    if best and target.quant == "fp16":
        raise OptionError("effort", "fp16 is not quantized, so this would do nothing")
    if best and methods:
        raise OptionError(methods[0], "`effort: best` replaces NNCF's methods; keep one of them")
    users = "`effort: best`, `awq` or `scale_estimation`"
    may = target.effort == "auto" and QUANTS[target.quant] < FULL_BITS
    check_calibration_is_used(target, best or may or bool(methods), users)


def _check_for_npu(target: TargetKeys) -> None:
    if target.quant == AUTO:
        raise OptionError("quant", "an NPU cannot mix precisions; use int4 with `effort: best`")
    if target.symmetric is False:
        raise OptionError("symmetric", "an NPU needs symmetric weights; leave this unset")
    if target.group_size not in (None, *NPU_GROUP_SIZES):
        raise OptionError("group_size", "an NPU takes 128, or -1 for a whole row")
    if target.ratio not in (None, 1):
        raise OptionError("ratio", "an NPU needs a ratio of 1; leave this unset")
