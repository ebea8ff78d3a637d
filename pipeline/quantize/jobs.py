"""The modules that only a child process may import."""

from typing import TYPE_CHECKING

from pipeline.workers.lazy import lazy_modules

if TYPE_CHECKING:
    from pipeline.quantize import steps
else:
    __getattr__ = lazy_modules(__package__)
