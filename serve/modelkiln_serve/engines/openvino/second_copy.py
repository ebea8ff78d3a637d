"""Loads a model a second time, for requests that its served pipeline cannot take."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.shape import ModelShape
from modelkiln_serve.model.spec import ModelSpec

Model = TypeVar("Model")


class SecondCopy(Generic[Model]):
    """Another copy of a model, which is loaded on first use if there is memory for it."""

    def __init__(
        self,
        spec: ModelSpec,
        load: Callable[[], Model],
        working_bytes: Callable[[ModelShape], int],
        refusal: Callable[[str], RefusedError],
    ) -> None:
        """Stores how to load the copy. `refusal` makes the error for a lack of memory."""
        self._spec, self._load, self._loading = spec, load, threading.Lock()
        self._working_bytes, self._refusal = working_bytes, refusal
        self.loaded: Model | None = None

    def load(self) -> Model:
        """Loads the model at the first call. Any thread may call it."""
        with self._loading:
            if self.loaded is None:
                self._require_memory()
                self.loaded = self._load()
            return self.loaded

    def _require_memory(self) -> None:
        spec = self._spec
        facts = read_facts(spec.format, spec.path)
        more = facts.weight_bytes + self._working_bytes(facts.shape)
        if spec.memory_bytes + more > (spec.device_bytes or host_memory()):
            raise self._refusal(
                f"loads the model a second time, and {spec.device} has no room for another "
                f"{format_size(more)}"
            )
