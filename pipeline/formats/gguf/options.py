"""Which of a target's keys GGUF can honour, and how large the file will be."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.formats.gguf.imatrix import read_imatrix
from pipeline.formats.gguf.types import ALIASES, FILE_TYPES, FLOAT_TYPES, bits_of, type_for_row
from pipeline.quantize.inputs import AUTO
from pipeline.quantize.options import check_budget_keys, check_calibration_is_used
from pipeline.recipe.errors import OptionError, nearest
from pipeline.source.reference import Blueprint, sees
from serve.errors import InputError

if TYPE_CHECKING:
    from pipeline.recipe.model import Target

DEFAULT_QUANT = "Q4_K_M"
# The token list, their types and the merges, for each token of the vocabulary.
_HEADER_BYTES_PER_TOKEN = 36
# llama.cpp's _M and _L mixes give more bits to about half of these matrices.
_FAVOURED = re.compile(r"v_proj|down_proj|\.w2\.|mlp\.c_proj")
_FAVOURED_TYPES = {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K", "Q3_K_M": "Q5_K", "Q3_K_L": "Q8_0"}
_FAVOURED_TYPES |= {"Q2_K": "Q4_K"}


def quant_named(text: str) -> str | None:
    label = text.strip().upper()
    return label if label in FILE_TYPES else ALIASES.get(label)


def check_target(target: "Target") -> None:
    quant = AUTO if target.quant.lower() == AUTO else quant_named(target.quant or DEFAULT_QUANT)
    if not quant:
        remedy = nearest(target.quant, [*FILE_TYPES, AUTO])
        raise OptionError("quant", f"{target.quant!r} is not a GGUF type; {remedy}")
    if not re.fullmatch(r"CPU|GPU(\.\d{1,3})?", target.device):
        raise OptionError("device", f"GGUF runs on CPU, GPU or GPU.<n>, not {target.device!r}")
    for key in ("group_size", "symmetric", "ratio", "awq", "scale_estimation"):
        if getattr(target, key) is not None:
            raise OptionError(key, "only an openvino target has this key")
    target.quant = quant
    check_budget_keys(target)
    _check_accuracy_keys(target)


def computes_imatrix(target: "Target") -> bool:
    if target.imatrix is not None or target.save_imatrix or target.quant == AUTO:
        return target.imatrix is True or bool(target.save_imatrix)
    kind = FILE_TYPES[target.quant]
    # The solver has no codec for IQ3_S, so that is the best that can be done for it.
    return kind.needs_imatrix or (target.effort == "best" and kind.main == "IQ3_S")


def _check_accuracy_keys(target: "Target") -> None:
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
    check_calibration_is_used(target, best or computes_imatrix(target), users)


def check_imatrix_files(target: "Target") -> None:
    if isinstance(target.imatrix, Path):
        read_imatrix(target.imatrix)
    if (saved := target.save_imatrix) and (saved.is_dir() or not saved.parent.is_dir()):
        raise InputError(f"save_imatrix must name a file in a folder that exists, not {saved}")


def estimate_bytes(quant: str, blueprint: Blueprint) -> int:
    main = FILE_TYPES[quant].main
    tied = blueprint.embedding in blueprint.tied.values()
    vocabulary = blueprint.loaded_tensors[blueprint.embedding][0]
    bits = 0.0
    for name, shape in blueprint.untied(blueprint.saved_tensors).items():
        is_head = shape[0] == vocabulary and (tied or "head" in name or "embed_out" in name)
        kinds = [main]
        if len(shape) < 2:
            kinds = ["F32"]
        elif sees(name):
            kinds = ["F16"]
        elif is_head and main not in (*FLOAT_TYPES, "Q8_0"):
            kinds = ["Q6_K"]
        elif _FAVOURED.search(name):
            kinds.append(_FAVOURED_TYPES.get(quant, main))
        widths = [bits_of(type_for_row(kind, shape[-1] if shape else 1)) for kind in kinds]
        bits += math.prod(shape) * sum(widths) / len(widths)
    return round(bits / 8) + vocabulary * _HEADER_BYTES_PER_TOKEN
