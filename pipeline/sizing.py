"""Turns a recipe's `serve` keys into the settings that an artifact is served with."""

from serve.engines import require_device, require_library
from serve.errors import MachineError
from serve.host_memory import host_memory
from serve.memory import Fit, fit_model
from serve.settings import Format, ServeOptions
from serve.shape import ModelShape


def check_device(format: Format, device: str) -> None:
    require_library(format)
    if device != "CPU":
        require_device(format, device)


def has_device(format: Format, device: str) -> bool:
    try:
        check_device(format, device)
    except MachineError:
        return False
    return True


def fit_here(
    format: Format, device: str, shape: ModelShape, weights: int, options: ServeOptions
) -> Fit:
    """For an absent device, the host's memory stands in until `smoke` sizes it there."""
    budget = None if has_device(format, device) else host_memory()
    return fit_model(format, device, shape, weights, options, budget)
