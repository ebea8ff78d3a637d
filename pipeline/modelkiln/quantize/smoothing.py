"""Moves a part of the inputs' largest channels from a norm into the matrices that it feeds.

The function stays the same. The runtime loses less when it rounds those inputs to 8 bits, as in
SmoothQuant (Xiao et al. 2022, arXiv:2211.10438), and their weights are rounded more finely, as in
AWQ (Lin et al. 2023, arXiv:2306.00978). Norms are found by watching the model, and in the file by
their values, so no table for each architecture is needed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.hessian import LayerProblems
from modelkiln.quantize.inputs import Layer
from modelkiln.quantize.matching import Matrix, layer_of
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.source.model import SourceModel

_FILE = "norms.safetensors"


class Norm(NamedTuple):
    """A norm of a file, whose output goes to matrices that the solver writes and nowhere else."""

    tensor: str
    values: Tensor
    feeds: list[WeightId]

    def scales(self, problems: LayerProblems) -> Tensor:
        """Returns what to divide its channels by: the mean of what its matrices would choose."""
        wanted = [problems.sensitivity(each).smoothing for each in self.feeds]
        return torch.stack(wanted).log().mean(0).exp()


class NormWatcher:
    """Finds the norms that feed only matrices, while gradients go through a part of the model.

    The model gets a view of each norm's output, and the matrices get the output itself. So a
    gradient reaches the view only if something else has used it.
    """

    def __init__(self) -> None:
        self._outputs: dict[Any, Tensor] = {}
        self._feeds: defaultdict[Any, set[WeightId]] = defaultdict(set)
        self._used_otherwise: set[Any] = set()

    @contextmanager
    def watching(self, modules: Iterable[Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in modules:
                if [each.dim() for each in module.parameters()] == [1]:
                    hooks.enter_context(module.register_forward_hook(self._keep, with_kwargs=True))
            yield
        self._outputs.clear()

    def _keep(self, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        if len(args) > 1 or kwargs or not (isinstance(output, Tensor) and output.requires_grad):
            self._used_otherwise.add(module)
            return output
        self._outputs[module], view = output, output.view_as(output)
        view.register_hook(lambda _: self._used_otherwise.add(module))
        return view

    def bypassed(self, weight_id: WeightId, inputs: Tensor) -> Tensor:
        """Returns a matrix's inputs, straight from the norm if they are a view of its output."""
        for module, output in self._outputs.items():
            if inputs._base is output and (inputs.shape, inputs.stride()) == (
                output.shape,
                output.stride(),
            ):
                self._feeds[module].add(weight_id)
                return output
        return inputs

    def save(self, folder: Path, model: SourceModel) -> None:
        """Saves what each norm multiplies its channels by, under the matrices that it feeds."""
        gains = {}
        for module, feeds in self._feeds.items():
            if module not in self._used_otherwise and all(w.expert is None for w in feeds):
                # Their mean is zero and their size one, so normalizing leaves them as they are.
                signs = torch.ones_like(next(module.parameters()), dtype=model.dtype)
                signs[::2] = -1
                gain = module(signs[None, None]).flatten() * signs
                gains[" ".join(sorted(each.parameter for each in feeds))] = gain.float()
        save_checkpoint(folder / _FILE, gains)
        self._feeds.clear()


def find_norms(
    folder: Path,
    layer: Layer,
    vectors: Mapping[str, Tensor],
    solved: list[Matrix],
    rows: Mapping[WeightId, int],
) -> Iterator[Norm]:
    """Finds a layer's norms among a file's `vectors`. `rows` counts each source matrix's.

    A norm is left out unless exactly one vector has its values, and the solver writes every row
    that it feeds.
    """
    for names, gain in load_checkpoint(folder / _FILE).items():
        feeds = [WeightId(name) for name in names.split()]
        same = [
            name
            for name, values in vectors.items()
            if layer_of(name) == layer and values.shape == gain.shape
            if torch.allclose(values, gain, rtol=0.01, atol=0.001)
        ]
        written = [sum(len(m.rows) for m in solved if m.weight_id == each) for each in feeds]
        if len(same) == 1 and written == [rows.get(each) for each in feeds]:
            yield Norm(same[0], vectors[same[0]], feeds)
