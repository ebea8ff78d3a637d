"""Steps into a model's matrix products, whichever module makes them.

Watching the operation, not `nn.Linear`, also finds stacked experts and GPT-2's transposed layers.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class WeightId(NamedTuple):
    """One matrix of the source model."""

    parameter: str
    expert: int | None = None


Matmul = Callable[[WeightId, Tensor, Tensor], Tensor]
"""From a site, its inputs [..., columns] and its weights [rows, columns], the product."""


def matrices_in(name: str, data: Tensor) -> dict[WeightId, Tensor]:
    if data.dim() == 3:
        return {WeightId(name, expert): matrix for expert, matrix in enumerate(data)}
    return {WeightId(name): data} if data.dim() == 2 else {}


class MatmulHook(TorchFunctionMode):  # type: ignore[misc]
    """Inside, `matmul` computes every product with one of these named, loaded parameters."""

    def __init__(self, parameters: Iterable[tuple[str, Tensor]], matmul: Matmul) -> None:
        super().__init__()
        self.matmul = matmul
        self.sites = {
            (matrix.data_ptr(), matrix.numel()): weight_id
            for name, parameter in parameters
            for weight_id, matrix in matrices_in(name, parameter.data).items()
        }

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs:
            inputs, weights, bias = args[0], args[1], args[2] if len(args) > 2 else None
        elif function is torch.addmm and not kwargs:
            bias, inputs, weights = args[0], args[1], args[2].T
        else:
            return function(*args, **(kwargs or {}))
        if not (weight_id := self.sites.get((weights.data_ptr(), weights.numel()))):
            return function(*args)
        result = self.matmul(weight_id, inputs, weights)
        return result if bias is None else result + bias
