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

    # Layers take turns in one set of buffers, since fresh memory costs more than the copy.
    buffer = cache(lambda name, shape: torch.empty(shape))
    # A layer is widened whole, since some read their parts' weights without calling them.
    stacks = (m for m in model.modules() if isinstance(m, torch.nn.ModuleList))
    layers: set[Any] = set()
    inner: set[Any] = set()
    for layer in (layer for stack in stacks for layer in stack):
        if layer not in inner:
            layers.add(layer)
            inner.update(layer.modules())

    def widen(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for name, parameter in module.named_parameters(recurse=module in layers):
            if (narrow := parameter.data).is_floating_point() and narrow.dtype != torch.float32:
                stored[parameter] = narrow
                shares = module in layers or type(module) is torch.nn.Linear
                parameter.data = (
                    buffer(name, narrow.shape).copy_(narrow) if shares else narrow.float()
                )
        # Some callers round a module's input to the type of its stored weights.
        return (inputs[0].float(),) if type(module) is torch.nn.Linear else inputs

    def restore(module: Any, *_: Any) -> None:
        for parameter in module.parameters(recurse=module in layers):
            parameter.data = stored.pop(parameter, parameter.data)

    for module in model.modules():
        if module in layers or module not in inner:
            module.register_forward_pre_hook(widen)
            module.register_forward_hook(restore)


def compute_quickly(model: Any) -> Any:
    """For many short steps, each of which would otherwise widen every weight again."""
    if model.dtype != compute_dtype(torch.device("cpu")):
        if model.num_parameters() < _SMALL_MODEL_WEIGHTS:
            return model.float()
        compute_in_float32(model)
    return model
