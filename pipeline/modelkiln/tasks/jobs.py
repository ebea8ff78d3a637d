"""Lists the modules that only a child process may import."""

from typing import TYPE_CHECKING

from modelkiln.stages.children.lazy import lazy_modules

if TYPE_CHECKING:
    from modelkiln.tasks import harness
else:
    __getattr__ = lazy_modules(__package__)
