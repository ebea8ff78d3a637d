"""The modules that only a child process may import."""

from typing import TYPE_CHECKING

from pipeline.workers.lazy import lazy_modules

if TYPE_CHECKING:
    from pipeline.formats.gguf import (
        convert,
        importance,
        inspection,
        logits,
        quantize,
        rewriter,
        split,
    )
else:
    __getattr__ = lazy_modules(__package__)
