"""Finds a target's device on this machine, and the serving settings that fit there."""

from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.engines import require_device, require_library, resolve_device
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


def real_device(format: Format, device: str) -> str:
    """Resolves a device name to the device that would run the model here.

    An absent device is returned unchanged, so that an error can name it.
    """
    return resolve_device(format, device) if has_device(format, device) else device


def fit_here(
    format: Format, device: str, shape: ModelShape, weights: int, options: ServeOptions
) -> Fit:
    """Fits the serving settings to the device's memory on this machine.

    If the device is absent, the host's memory is used until `smoke` runs on the real device.
    """
    budget = None if has_device(format, device) else host_memory()
    return fit_model(format, real_device(format, device), shape, weights, options, budget)
