"""What the gradients tell of a matrix: which tokens and which outputs its errors matter on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import rounding_losses, smoothing_scales
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.codecs.base import divided
from modelkiln.quantize.feedback import shrunk
from modelkiln.quantize.inputs import Layer
from modelkiln.quantize.matmul_hook import WeightId

# Rounding is tried on one token of so many.
_ROUNDED_TOKENS = 8
# A block of outputs holds whole attention heads. A taller matrix is a vocabulary or an MLP's.
_OUTPUT_BLOCK, _MOST_OUTPUTS = 256, 8192
_LEAST_OUTPUT_DAMPING = 0.2
# Feedback among rows is used only if it leaves less than this share of the loss. It takes time, and
# a small gain on the sample does not carry over to other text.
_WORTH_FEEDBACK = 0.8


def _empty() -> Tensor:
    return torch.zeros(0)


@dataclass
class Sensitivity:
    """One matrix's statistics, from the part of the text whose gradients were taken."""

    row_weights: Tensor
    """[rows]: each output's share of the gradient. They sum to one."""
    token_weights: Tensor = field(default_factory=_empty)
    """What a unit of squared error on each token adds to the mean KL divergence."""
    counts: Tensor = field(default_factory=_empty)
    """The number of tokens in each product that the matrix took part in."""
    rounding_losses: Tensor = field(default_factory=lambda: torch.zeros(2, 2))
    """The mean KL that rounding the inputs adds: [plain or smoothed, `ACTIVATION_BLOCKS`]."""
    smoothing: Tensor = field(default_factory=_empty)
    """[columns]: the `smoothing_scales` of its inputs."""
    output_blocks: Tensor = field(default_factory=_empty)
    """The damped Hessian of each run of outputs, if feedback among rows gains enough."""
    left_by_output_feedback: Tensor = field(default_factory=lambda: torch.ones(()))
    """The share of the loss that remains when rows make up for each other's errors."""
    inputs: Tensor = field(default_factory=_empty)
    """[tokens, columns], for the head alone, which is solved before any text reaches it again."""
    looked_up: Tensor = field(default_factory=_empty)
    """[columns, columns]: an embedding's Hessian, which is that of its rows' gradients."""

    def output_hessian(self, rows: Tensor) -> Tensor | None:
        """Returns the Hessian of these rows' outputs, or None if feedback among rows gains little.

        It gains much for an attention head's queries and keys.
        """
        if not len(self.output_blocks):
            return None
        return torch.block_diag(*self.output_blocks)[rows][:, rows]

    def save(self, folder: Path, weight_id: WeightId) -> None:
        save_checkpoint(_file(folder, weight_id), vars(self))

    @classmethod
    def load(cls, folder: Path, weight_id: WeightId, rows: int, device: torch.device) -> Self:
        """Loads the statistics. A matrix that took part in no product gets empty ones."""
        # Raise if the layer's folder is gone, so that its matrices are not taken for unused ones.
        folder.stat()
        parts = load_checkpoint(_file(folder, weight_id)) or vars(cls(torch.ones(rows) / rows))
        return cls(**{name: part.to(device) for name, part in parts.items()})


class SensitivityAccumulator:
    """Sums one matrix's `Sensitivity` over batches of tokens.

    `window` is the length of one, if each product's tokens are whole windows in order.
    """

    def __init__(self, weights: Tensor, window: int | None, keeps_inputs: bool = False) -> None:
        (rows, columns), device = weights.shape, weights.device
        self._window, self._keeps_inputs = window, keeps_inputs
        self._sizes: list[Tensor] = []
        self._inputs: list[Tensor] = []
        self._squares = torch.zeros(columns, device=device)
        self._weight_squares = torch.linalg.vector_norm(weights, dim=0).float().square()
        self._row_weights = torch.full((rows,), 1e-30, device=device)
        blocks = -(-rows // _OUTPUT_BLOCK) if rows <= _MOST_OUTPUTS else 0
        self._output_blocks = torch.zeros(blocks, _OUTPUT_BLOCK, _OUTPUT_BLOCK, device=device)
        self._rounding_losses = torch.zeros(2, 2, device=device)
        self._looked_up: Tensor | None = None

    def add_inputs(self, inputs: Tensor) -> int:
        """Adds a product's inputs [tokens, columns], and returns the product's number."""
        self._sizes.append(torch.zeros(len(inputs), device=inputs.device))
        self._inputs += [inputs] * self._keeps_inputs
        self._squares += inputs[~sinks(len(inputs), self._window, inputs)].float().square().sum(0)
        return len(self._sizes) - 1

    def add_gradients(self, product: int, gradients: Tensor) -> None:
        """Adds the gradients [tokens, rows] of a product's outputs."""
        self._sizes[product] = sizes = torch.linalg.vector_norm(gradients, dim=1).float()
        sizes = sizes * ~sinks(len(sizes), self._window, sizes)
        self._row_weights += ((sizes > 0).to(gradients.dtype) @ gradients.square()).float()
        if len(self._output_blocks):
            evened = gradients * divided(sizes.sqrt(), sizes).to(gradients.dtype)[:, None]
            evened = torch.nn.functional.pad(evened, (0, -evened.shape[1] % _OUTPUT_BLOCK))
            runs = evened.view(len(evened), -1, _OUTPUT_BLOCK).transpose(0, 1)
            self._output_blocks += runs.mT @ runs

    def add_rounding(self, inputs: Tensor, gradients: Tensor) -> None:
        """Adds the loss from rounding a sample of the inputs, given the gradients that reach them.

        Attention sinks are too unlike other tokens to be sampled, so each of them counts.
        """
        every, scales = _ROUNDED_TOKENS if self._window else 1, self._smoothing()
        samples = [(every, slice(every - 1, None, every))]
        samples += [(1, slice(None, None, self._window))] * bool(self._window)
        for weight, sample in samples:
            given, back = inputs[sample], gradients[sample]
            losses = rounding_losses(given, back), rounding_losses(given / scales, back * scales)
            self._rounding_losses += weight * torch.stack(losses)

    def add_lookups(self, gradients: Tensor, rows: Tensor) -> None:
        """Adds an embedding's lookups: the rows that were read, and their gradients."""
        moments = (gradients.T @ gradients).float()
        self._looked_up = moments if self._looked_up is None else self._looked_up + moments
        self._row_weights += torch.bincount(rows, minlength=len(self._row_weights))

    def _smoothing(self) -> Tensor:
        return smoothing_scales(self._squares, self._weight_squares)

    def _token_weights(self) -> Tensor:
        """Weighs each token by its gradient.

        In theory a token weighs its gradient's size squared, as the sinks do here. That is so
        uneven that a few tokens would stand for all, so the others weigh the size itself.
        """
        sizes = torch.cat([*self._sizes, self._squares[:0]])
        others = sizes * ~(is_sink := sinks(len(sizes), self._window, sizes))
        return sizes * torch.where(is_sink, sizes, divided(others @ others, others.sum()))

    def sensitivity(self, all_tokens: int) -> Sensitivity:
        half_mean, weights = 0.5 / all_tokens, self._token_weights()
        found = Sensitivity(
            row_weights=self._row_weights / self._row_weights.sum(),
            token_weights=half_mean * weights,
            counts=torch.tensor(list(map(len, self._sizes))),
            rounding_losses=half_mean * self._rounding_losses,
            smoothing=self._smoothing(),
        )
        if self._inputs:
            found.inputs = torch.cat(self._inputs)
        if self._looked_up is not None:
            found.looked_up = half_mean * self._looked_up
        blocks = [shrunk(b, len(weights), _LEAST_OUTPUT_DAMPING) for b in self._output_blocks]
        left = sum(torch.linalg.cholesky_ex(b)[0].diagonal().square().sum() for b in blocks)
        if left < _WORTH_FEEDBACK * (whole := sum(block.trace() for block in blocks)):
            found.output_blocks, found.left_by_output_feedback = torch.stack(blocks), left / whole
        return found


def sinks(tokens: int, window: int | None, like: Tensor) -> Tensor:
    """Marks each window's first token. These attention sinks are alike, and often huge."""
    places = torch.arange(tokens, device=like.device)
    return places % window == 0 if window else places < 0


def stats_folder(calibration: Path, layer: Layer) -> Path:
    return calibration / ("outer" if layer is None else f"layer-{layer}")


def _file(folder: Path, weight_id: WeightId) -> Path:
    return folder / f"{weight_id.parameter}-{weight_id.expert}.safetensors"
