"""The Hessian of each matrix: what its quantization errors cost in KL divergence.

It is the second moment of the matrix's inputs, as in GPTQ, with each token weighted by its
gradient, as in GuidedQuant (Kim et al. 2025, arXiv:2505.07004).
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS, rounding_losses
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.codecs.base import divided
from modelkiln.quantize.feedback import damped
from modelkiln.quantize.matmul_hook import WeightId

# Rounding is tried on one token of so many.
_ROUNDED_TOKENS = 8
_DAMPING, _OUTPUT_DAMPING = 4, 0.3
# A block of outputs holds whole attention heads. No matrix of queries is taller than this.
_OUTPUT_BLOCK, _MOST_OUTPUTS = 256, 8192
_WORTH_FEEDBACK = 0.8


@dataclass
class HessianStats:
    """An error D adds about sum(row_weights[i] * D[i] @ H @ D[i]) to the mean KL divergence."""

    hessian: Tensor
    """[columns, columns], from every token but the first of a window."""
    sink_inputs: Tensor
    """[windows, columns]. First tokens are attention sinks: alike, and often enormous."""
    row_weights: Tensor
    """[rows], summing to one: how much of the gradient each output has."""
    tokens: Tensor
    rounding_losses: Tensor
    """For each of `ACTIVATION_BLOCKS`, the mean KL that rounding the inputs adds."""
    output_blocks: Tensor
    """[blocks, n, n]: the second moment of the gradients, for each run of neighbouring outputs."""

    def damped_hessian(self) -> Tensor:
        """H. Damping grows as the tokens for each column get fewer, since a sample overfits.

        The sinks' share is hardly damped: they are the same in any text, and the columns can
        cancel each other's errors on them exactly.
        """
        share = 0.01 + _DAMPING * len(self.hessian) / max(1, int(self.tokens))
        sinks = self.sink_inputs.T @ self.sink_inputs
        return damped(self.hessian, share) + sinks + torch.diag(1e-3 * sinks.diagonal())

    @cached_property
    def left_by_output_feedback(self) -> float:
        """The share of the loss that remains when rows make up for each other's errors."""
        blocks = [damped(block, _OUTPUT_DAMPING) for block in self.output_blocks]
        left = sum(torch.linalg.cholesky_ex(b)[0].diagonal().square().sum().item() for b in blocks)
        whole = sum(block.trace().item() for block in blocks)
        return float(left / whole) if left < _WORTH_FEEDBACK * whole else 1

    def output_hessian(self, rows: Tensor) -> Tensor | None:
        """For these rows, if that pays. It does for an attention head's queries and keys."""
        if self.left_by_output_feedback == 1:
            return None
        blocks = (damped(block, _OUTPUT_DAMPING) for block in self.output_blocks)
        return torch.block_diag(*blocks)[rows][:, rows]

    @classmethod
    def unseen(cls, rows: int, columns: int, device: torch.device) -> Self:
        """For an expert that no token reached, or a table of positions: all columns are alike."""
        hessian = 1e-6 * torch.eye(columns, device=device)
        row_weights, losses = (
            hessian.new_full((rows,), 1 / rows),
            torch.zeros(len(ACTIVATION_BLOCKS)),
        )
        return cls(hessian, hessian[:0], row_weights, torch.tensor(0), losses, hessian.new_zeros(0))

    def save(self, folder: Path, weight_id: WeightId) -> None:
        # As correlations they fit half precision, which halves the disk needed.
        sizes = self.hessian.diagonal().sqrt().clamp(min=1e-18)
        halved = {"hessian": (self.hessian / sizes / sizes[:, None]).half(), "sizes": sizes}
        save_checkpoint(_file(folder, weight_id), vars(self) | halved)

    @classmethod
    def load(cls, folder: Path, weight_id: WeightId, device: torch.device) -> Self | None:
        if not (parts := load_checkpoint(_file(folder, weight_id), device)):
            return None
        sizes = parts.pop("sizes")
        return cls(**parts | {"hessian": parts["hessian"].float() * sizes * sizes[:, None]})


def _file(folder: Path, weight_id: WeightId) -> Path:
    return folder / f"{weight_id.parameter}-{weight_id.expert}.safetensors"


class HessianAccumulator:
    """Sums one matrix's Hessian over batches of tokens."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        self.hessian = torch.zeros(columns, columns, device=device)
        self.sink_inputs = [self.hessian[:0].clone()]
        self.row_weights = torch.zeros(rows, device=device)
        self.tokens = 0
        blocks = -(-rows // _OUTPUT_BLOCK) if rows <= _MOST_OUTPUTS else 0
        self.output_blocks = torch.zeros(blocks, _OUTPUT_BLOCK, _OUTPUT_BLOCK, device=device)
        self.rounding_losses = torch.zeros(len(ACTIVATION_BLOCKS), device=device)
        self.looked_up = torch.zeros(1, 1, device=device)
        self.sizes = self.squares = torch.zeros((), device=device)

    def add(self, inputs: Tensor, gradients: Tensor, window: int | None) -> None:
        """Both are [tokens, any]. `window` is its length, if they are whole windows in order."""
        sizes = torch.linalg.vector_norm(gradients, dim=1).float()
        if window:
            self.sink_inputs.append(inputs[::window].float() * sizes[::window, None])
            sizes[::window] = 0
        # In theory a token weighs its gradient's size squared. That is so uneven that a few
        # tokens would stand for all, so it weighs the size itself.
        weighted = inputs * sizes.sqrt().to(inputs.dtype)[:, None]
        self.hessian += weighted.T @ weighted
        self.row_weights += ((sizes > 0).to(gradients.dtype) @ gradients.square()).float()
        if len(self.output_blocks):
            evened = gradients * divided(sizes.sqrt(), sizes).to(gradients.dtype)[:, None]
            evened = torch.nn.functional.pad(evened, (0, -evened.shape[1] % _OUTPUT_BLOCK))
            runs = evened.view(len(evened), -1, _OUTPUT_BLOCK).transpose(0, 1)
            self.output_blocks += runs.mT @ runs
        self.sizes, self.squares = self.sizes + sizes.sum(), self.squares + sizes @ sizes
        self.tokens += len(inputs)

    def add_rounding(self, inputs: Tensor, gradients: Tensor, window: int | None) -> None:
        """As `add`, with the gradients that reach the inputs. Sinks are too unlike to sample."""
        every = _ROUNDED_TOKENS if window else 1
        sample = slice(every - 1, None, every)
        self.rounding_losses += every * rounding_losses(inputs[sample], gradients[sample])
        if window:
            self.rounding_losses += rounding_losses(inputs[::window], gradients[::window])

    def add_lookups(self, gradients: Tensor, rows: Tensor) -> None:
        """For an embedding: the rows that were looked up, and the gradients that reached them."""
        self.looked_up = self.looked_up + gradients.T @ gradients
        self.row_weights += torch.bincount(rows, minlength=len(self.row_weights)).to(
            self.row_weights.device
        )
        self.tokens += len(rows)

    def stats(self, all_tokens: int) -> HessianStats:
        half_mean = 0.5 / all_tokens
        hessian = self.hessian * (self.squares / self.sizes.clamp(min=1e-30))
        row_weights = self.row_weights + 1e-30
        return HessianStats(
            hessian=half_mean * (hessian + self.looked_up),
            sink_inputs=torch.cat(self.sink_inputs) * half_mean**0.5,
            row_weights=row_weights / row_weights.sum(),
            tokens=torch.tensor(self.tokens),
            rounding_losses=half_mean * self.rounding_losses,
            output_blocks=self.output_blocks,
        )
