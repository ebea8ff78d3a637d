"""Runs a model a part at a time: the embedding, any one layer, or the head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.matmul_hook import Matmul, MatmulHook

BATCH = 4
"""Windows at a time: few enough to stay in the processor's cache."""

StandIn = Callable[..., Tensor]
"""Takes a layer's index, and then what the layer would."""


class LayerwiseRunner:
    """The model's own code does the work, so no architecture is described here."""

    def __init__(self, decoder: Decoder, window: Tensor) -> None:
        self.decoder = decoder
        self.window = window[None].to(decoder.device)
        self._calls: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._returns_tuple = self._probe_layer_result()

    def _probe_layer_result(self) -> bool:
        results: list[Any] = []
        hook = self.decoder.layers[0].register_forward_hook(lambda _, __, out: results.append(out))
        with hook, torch.no_grad(), self.decoder.streaming():
            self.decoder.model.base_model(self.window[:, :2], use_cache=False)
        return isinstance(results[0], tuple)

    @contextmanager
    def _layers_replaced(self, stand_in: StandIn) -> Iterator[None]:
        def forward(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden = stand_in(index, *args, **kwargs)
            return (hidden, None, None) if self._returns_tuple else hidden

        for index, layer in enumerate(self.decoder.layers):
            layer.forward = partial(forward, index)
        try:
            yield
        finally:
            for layer in self.decoder.layers:
                del layer.forward

    def outer(self) -> Any:
        """A context in which `embed` and `logits` can be called."""
        return self.decoder.loaded(self.decoder.outer_parameters())

    def layer(self, index: int) -> Any:
        """A context in which `run` can be called for this layer."""
        return self.decoder.loaded(self.decoder.layers[index].parameters())

    def hooked(self, parameters: Any, matmul: Matmul) -> MatmulHook:
        return MatmulHook(((self.decoder.names[p], p) for p in parameters), matmul)

    def embed(self, batch: int, windows: Tensor) -> Tensor:
        """What the first layer is given. The rest of each layer's arguments are kept for `run`.

        They can depend on the tokens, as Gemma 4's inputs for each layer and its shared keys do.
        """
        given = []

        def record(index: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self._calls[batch, index] = args, kwargs
            given.append(hidden)
            return hidden

        with self._layers_replaced(record):
            self.decoder.model.base_model(windows.to(self.decoder.device), use_cache=False)
        return given[0]

    def run(self, index: int, batch: int, hidden: Tensor, matmul: Matmul | None = None) -> Tensor:
        layer, (args, kwargs) = self.decoder.layers[index], self._calls[batch, index]
        if matmul:
            with self.hooked(layer.parameters(), matmul):
                result = layer(hidden, *args, **kwargs)
        else:
            result = layer(hidden, *args, **kwargs)
        return result[0] if self._returns_tuple else result

    def logits(self, hidden: Tensor) -> Tensor:
        """From what the last layer gave for one window."""
        with self._layers_replaced(lambda *_, **__: hidden):
            return self.decoder.model(self.window, use_cache=False).logits
