"""The modules that only a child process may import."""

from typing import TYPE_CHECKING

from modelkiln.stages.children.lazy import lazy_modules

if TYPE_CHECKING:
    from modelkiln.formats.openvino import (
        compress,
        export_configs,
        exporter,
        ovms_encoder,
        plain_granite,
        runtime,
        writer,
    )
else:
    __getattr__ = lazy_modules(__package__)
