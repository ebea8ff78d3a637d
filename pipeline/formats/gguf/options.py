"""Which of a target's keys GGUF can honour, and how large the file will be."""

import math
import re
from typing import TYPE_CHECKING

from pipeline.formats.gguf.types import ALIASES, FILE_TYPES, FLOAT_TYPES, bits_of, type_for_row
from pipeline.recipe.errors import OptionError, nearest
from pipeline.source.reference import Blueprint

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
    quant = quant_named(target.quant or DEFAULT_QUANT)
    if not quant:
        remedy = nearest(target.quant, FILE_TYPES)
        raise OptionError("quant", f"{target.quant!r} is not a GGUF type; {remedy}")
    if FILE_TYPES[quant].needs_imatrix:
        raise OptionError("quant", f"{quant} needs an importance matrix, which is not supported")
    if target.effort == "best":
        raise OptionError("effort", "only `fast` is supported")
    if not re.fullmatch(r"CPU|GPU(\.\d{1,3})?", target.device):
        raise OptionError("device", f"GGUF runs on CPU, GPU or GPU.<n>, not {target.device!r}")
    for key in ("group_size", "symmetric", "ratio"):
        if getattr(target, key) is not None:
            raise OptionError(key, "only an openvino target has this key")
    target.quant = quant


def estimate_bytes(quant: str, blueprint: Blueprint) -> int:
    main = FILE_TYPES[quant].main
    tied = blueprint.embedding in blueprint.tied.values()
    vocabulary = blueprint.loaded_tensors[blueprint.embedding][0]
    bits = 0.0
    for name, shape in blueprint.untied(blueprint.saved_tensors).items():
        is_head = shape[0] == vocabulary and (tied or name != blueprint.embedding)
        kinds = [main]
        if len(shape) < 2:
            kinds = ["F32"]
        elif is_head and main not in (*FLOAT_TYPES, "Q8_0"):
            kinds = ["Q6_K"]
        elif _FAVOURED.search(name):
            kinds.append(_FAVOURED_TYPES.get(quant, main))
        widths = [bits_of(type_for_row(kind, shape[-1] if shape else 1)) for kind in kinds]
        bits += math.prod(shape) * sum(widths) / len(widths)
    return round(bits / 8) + vocabulary * _HEADER_BYTES_PER_TOKEN
