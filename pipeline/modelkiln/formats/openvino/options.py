"""Chooses the OpenVINO defaults that suit a model, and estimates its IR's size."""

import math

from modelkiln.recipe.model import Target
from modelkiln.recipe.openvino import NPU_GROUP_SIZES, WHOLE_ROW
from modelkiln.source.reference import ModelInfo
from modelkiln.source.tensor_names import is_vision_tensor
from modelkiln_serve.common.errors import InputError

_GROUP_SIZES = (128, 64, 32)


def resolve_defaults(target: Target, info: ModelInfo) -> Target:
    if (target.awq or target.scale_estimation) and not info.is_text_decoder:
        raise InputError(
            "awq and scale_estimation need calibration, which takes text decoders only, not a "
            f"model for {info.task}; leave them out"
        )
    if target.quant == "fp16":
        return target
    on_npu = target.on_npu
    chosen: dict[str, object] = {"symmetric": on_npu or bool(target.symmetric)}
    if target.quant != "int8":
        common = math.gcd(*info.row_widths)
        sizes = NPU_GROUP_SIZES if on_npu else (*_GROUP_SIZES, WHOLE_ROW)
        valid = [size for size in sizes if common % size == 0]
        if target.group_size and common % target.group_size:
            raise InputError(
                f"group_size {target.group_size} does not divide the model's widths "
                f"({', '.join(map(str, info.row_widths))}); valid sizes: "
                f"{', '.join(map(str, valid))} (-1 is a whole row), or leave it unset"
            )
    if target.quant == "int4":
        chosen |= {"group_size": target.group_size or valid[0], "ratio": target.ratio or 1.0}
    return target.model_copy(update=chosen)


def estimate_bytes(target: Target, info: ModelInfo) -> int:
    vocabulary = info.loaded_tensors[info.embedding][0]
    bits = 0.0
    # A vision model's embedding is a graph of its own, so a tied head is stored again.
    tensors = info.loaded_tensors
    for name, shape in (tensors if info.task == "vision" else info.untied(tensors)).items():
        if len(shape) < 2 or target.quant == "fp16":
            bits += math.prod(shape) * (16 if target.quant == "fp16" else 32)
            continue
        if info.mxfp4_experts and len(shape) > 2:
            bits += math.prod(shape) * 4.25
            continue
        # Each group has an f16 scale, and a zero point as wide as its weights.
        row, zero_point = shape[-1], not target.symmetric
        group = target.group_size if target.group_size and target.group_size > 0 else row
        eight, four = 8 + (16 + 8 * zero_point) / row, 4 + (16 + 4 * zero_point) / group
        share = 0 if shape[0] == vocabulary or is_vision_tensor(name) else target.ratio or 0
        bits += math.prod(shape) * (share * four + (1 - share) * eight)
    # `quant: auto` has no ratio and was counted at 8 bits, so cap the estimate at `max_size`.
    return min(round(bits / 8), target.max_size or round(bits / 8))


def scratch_bytes(target: Target, info: ModelInfo) -> int:
    """Estimates the scratch disk: tracing maps a copy of the experts, and NNCF of its output."""
    experts = sum(math.prod(shape) for shape in info.loaded_tensors.values() if len(shape) > 2)
    return max(2 * experts, estimate_bytes(target, info))
