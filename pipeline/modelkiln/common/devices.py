"""Turns a recipe's `serve` keys into the settings that an artifact is served with."""

from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.engines import require_device, require_library
from modelkiln_serve.engines.memory import Fit, fit_model
from modelkiln_serve.model.settings import Format, ServeOptions
from modelkiln_serve.model.shape import ModelShape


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
