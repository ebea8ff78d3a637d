"""Lists the modules that run in a child process."""

from typing import TYPE_CHECKING

from modelkiln.stages.children.lazy import lazy_modules

if TYPE_CHECKING:
    from modelkiln.cases import judging
else:
    __getattr__ = lazy_modules(__package__)
