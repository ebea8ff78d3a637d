"""A source model whose weights stay in their mapped files until a layer of it is needed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from modelkiln.quantize.matmul_hook import WeightId, matrices_in
from modelkiln.source.precision import compute_dtype
from modelkiln.source.tensor_names import is_text_tensor
from modelkiln.source.weights import load_model
from modelkiln_serve.common.errors import InputError


def compute_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Decoder:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.model = load_model(folder, trust_remote_code).requires_grad_(False)
        # The other implementations run all experts in one operation, where none can be watched.
        self.model.set_experts_implementation("eager")
        self.device = compute_device()
        self.dtype = compute_dtype(self.device)
        self.config = self.model.config.get_text_config()
        self.layers = self._find_layers()
        self.names = {parameter: name for name, parameter in self.model.named_parameters()}
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)

    def _find_layers(self) -> Any:
        stacks = [
            module
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.ModuleList)
            and len(module) == self.config.num_hidden_layers
            and is_text_tensor(name)
        ]
        if not stacks:
            raise InputError(
                f"{type(self.model).__name__} has no stack of decoder layers to calibrate; "
                "use effort: fast with a type that needs no calibration"
            )
        return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))

    @contextmanager
    def loaded(self, parameters: Iterable[Any]) -> Iterator[None]:
        """Inside, the parameters are ready to compute with. Assign to `.data`, never write."""
        stored = {parameter: parameter.data for parameter in parameters}
        try:
            for parameter, data in stored.items():
                parameter.data = data.to(self.device, self.dtype)
            yield
        finally:
            for parameter, data in stored.items():
                parameter.data = data

    def outer_parameters(self) -> list[Any]:
        """The embedding, the last norm and the head."""
        inner = set(self.layers.parameters())
        return [
            p
            for name, p in self.model.named_parameters()
            if p not in inner and is_text_tensor(name)
        ]

    def matrices(self, layer: int | None) -> dict[WeightId, Tensor]:
        """A layer's matrices, or the outer ones, as [outputs, inputs]."""
        parameters = self.outer_parameters() if layer is None else self.layers[layer].parameters()
        transposed = {m.weight for m in self.model.modules() if isinstance(m, Conv1D)}
        found: dict[WeightId, Tensor] = {}
        for parameter in parameters:
            data = parameter.data.T if parameter in transposed else parameter.data
            found |= matrices_in(self.names[parameter], data)
        return found

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Inside, the whole model can be called, and loads each layer just for its turn."""
        with self.loaded(self.outer_parameters()), ExitStack() as hooks, ExitStack() as turn:

            def load(layer: Any, _: Any) -> None:
                turn.close()
                turn.enter_context(self.loaded(layer.parameters()))

            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(load))
            yield
