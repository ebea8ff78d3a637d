"""The arithmetic that a source model is run in."""

from functools import cache
from typing import Any

import torch

_SMALL_MODEL_WEIGHTS = 4 * 10**8


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is four times as fast where the hardware has it, and far slower where not."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get(
            "avx512_bf16"
        )
    return torch.bfloat16 if native else torch.float32


def compute_in_float32(model: Any) -> None:
    """A float32 copy of the whole model would need twice the checkpoint's memory."""
    stored: dict[Any, Any] = {}

    # Linear layers take turns in one buffer a shape, since fresh memory costs more than the copy.
    buffer = cache(lambda shape: torch.empty(shape))

    def widen(module: Any, _: Any) -> None:
        for parameter in module.parameters(recurse=False):
            stored[parameter] = narrow = parameter.data
            is_matrix = type(module) is torch.nn.Linear and narrow.dim() == 2
            copies = is_matrix and narrow.dtype != torch.float32
            parameter.data = buffer(narrow.shape).copy_(narrow) if copies else narrow.float()

    def restore(module: Any, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = stored.pop(parameter, parameter.data)

    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(restore)


def compute_quickly(model: Any) -> Any:
    """For many short steps, each of which would otherwise widen every weight again."""
    if model.dtype != compute_dtype(torch.device("cpu")):
        if model.num_parameters() < _SMALL_MODEL_WEIGHTS:
            return model.float()
        compute_in_float32(model)
    return model
