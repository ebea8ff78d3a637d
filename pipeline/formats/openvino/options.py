"""Which of a target's keys OpenVINO can honour, the defaults that suit a model, and its size."""

import math
import re
from typing import TYPE_CHECKING

from pipeline.quantize.inputs import AUTO
from pipeline.quantize.options import (
    check_budget_keys,
    check_calibration_is_used,
    check_model_calibrates,
)
from pipeline.recipe.errors import OptionError, nearest
from pipeline.source.reference import Blueprint, sees
from serve.errors import InputError

if TYPE_CHECKING:
    from pipeline.recipe.model import Target

QUANTS = {"int4": 4.5, "int8": 8.0, "fp16": 16.0}
WHOLE_ROW = -1

_GROUP_SIZES = (128, 64, 32)
_NPU_GROUP_SIZES = (128, WHOLE_ROW)
_ONE_DEVICE = r"(CPU|NPU|GPU(\.\d{1,3})?)"
_DEVICE = re.compile(rf"{_ONE_DEVICE}|AUTO|(AUTO|HETERO):{_ONE_DEVICE}(,{_ONE_DEVICE})*")
_KEYS = {"group_size": ("int4", AUTO), "ratio": ("int4",), "symmetric": ("int4", "int8", AUTO)}
_KEYS |= {"awq": ("int4",), "scale_estimation": ("int4",)}


def check_target(target: "Target") -> None:
    quant = (target.quant or "int4").lower()
    if quant not in (*QUANTS, AUTO):
        remedy = nearest(quant, [*QUANTS, AUTO])
        raise OptionError("quant", f"{target.quant!r} is not an OpenVINO precision; {remedy}")
    if not _DEVICE.fullmatch(target.device):
        forms = "CPU, GPU, GPU.<n>, NPU, AUTO, AUTO:<list> or HETERO:<list>"
        raise OptionError("device", f"{target.device!r} is not an OpenVINO device; use {forms}")
    for key in ("pre_tokenizer", "imatrix", "save_imatrix", "split_size"):
        if getattr(target, key) is not None:
            raise OptionError(key, "only a gguf target has this key")
    for key, quants in _KEYS.items():
        if getattr(target, key) is not None and quant not in quants:
            raise OptionError(key, f"{quant} has no such setting")
    size = target.group_size
    if size is not None and size != WHOLE_ROW and (size < 16 or size % 16):
        raise OptionError("group_size", "must be a multiple of 16, or -1 for a whole row")
    target.quant = quant
    check_budget_keys(target)
    _check_accuracy_keys(target)
    if target.device == "NPU":
        _check_for_npu(target)


def _check_accuracy_keys(target: "Target") -> None:
    best = target.effort == "best"
    methods = [key for key in ("awq", "scale_estimation") if getattr(target, key)]
    if best and target.quant == "fp16":
        raise OptionError("effort", "fp16 is not quantized, so this would do nothing")
    if best and methods:
        raise OptionError(methods[0], "`effort: best` replaces NNCF's methods; keep one of them")
    users = "`effort: best`, `awq` or `scale_estimation`"
    check_calibration_is_used(target, best or bool(methods), users)


def _check_for_npu(target: "Target") -> None:
    if target.quant == AUTO:
        raise OptionError("quant", "an NPU cannot mix precisions; use int4 with `effort: best`")
    if target.symmetric is False:
        raise OptionError("symmetric", "an NPU needs symmetric weights; leave this unset")
    if target.group_size not in (None, *_NPU_GROUP_SIZES):
        raise OptionError("group_size", "an NPU takes 128, or -1 for a whole row")
    if target.ratio not in (None, 1):
        raise OptionError("ratio", "an NPU needs a ratio of 1; leave this unset")


def fit_to_model(target: "Target", blueprint: Blueprint) -> "Target":
    check_model_calibrates(
        blueprint, bool(target.quant == AUTO or target.awq or target.scale_estimation)
    )
    if target.quant == "fp16":
        return target
    on_npu = target.device == "NPU"
    chosen: dict[str, object] = {"symmetric": on_npu or bool(target.symmetric)}
    if target.quant != "int8":
        common = math.gcd(*blueprint.row_widths)
        sizes = _NPU_GROUP_SIZES if on_npu else (*_GROUP_SIZES, WHOLE_ROW)
        valid = [size for size in sizes if common % size == 0]
        if target.group_size and common % target.group_size:
            raise InputError(
                f"group_size {target.group_size} does not divide the model's widths "
                f"({', '.join(map(str, blueprint.row_widths))}); valid sizes: "
                f"{', '.join(map(str, valid))} (-1 is a whole row), or leave it unset"
            )
    if target.quant == "int4":
        chosen |= {"group_size": target.group_size or valid[0], "ratio": target.ratio or 1.0}
    return target.model_copy(update=chosen)


def estimate_bytes(target: "Target", blueprint: Blueprint) -> int:
    vocabulary = blueprint.loaded_tensors[blueprint.embedding][0]
    bits = 0.0
    # A vision model's embedding is a graph of its own, so a tied head is stored again.
    tensors = blueprint.loaded_tensors
    for name, shape in (
        tensors if blueprint.task == "vision" else blueprint.untied(tensors)
    ).items():
        if len(shape) < 2 or target.quant == "fp16":
            bits += math.prod(shape) * (16 if target.quant == "fp16" else 32)
            continue
        # Each group has an f16 scale, and a zero point as wide as its weights.
        row, zero_point = shape[-1], not target.symmetric
        group = target.group_size if target.group_size and target.group_size > 0 else row
        eight, four = 8 + (16 + 8 * zero_point) / row, 4 + (16 + 4 * zero_point) / group
        share = 0 if shape[0] == vocabulary or sees(name) else target.ratio or 0
        bits += math.prod(shape) * (share * four + (1 - share) * eight)
    # With no ratio, `auto` was counted at its widest.
    return min(round(bits / 8), target.max_size or round(bits / 8))
