"""Defines the errors that reach the user. A message names the thing, the cause and the remedy."""

from typing import Any


class KilnError(Exception):
    """Base of every expected failure; `exit_code` is what the command line exits with."""

    exit_code = 1
    report: Any = None
    """The pipeline's `Report` of what was done before the failure, if anything was."""


class GateError(KilnError):
    """An artifact is broken, or has not been proven."""

    exit_code = 1


class InputError(KilnError):
    """The command's arguments, the recipe or the source are at fault."""

    exit_code = 2


class MachineError(KilnError):
    """The device, disk, memory, network or credentials are at fault."""

    exit_code = 3
