"""The Hessian of each matrix: what its quantization errors cost in KL divergence.

It is the second moment of the matrix's inputs, as in GPTQ, with each token weighted by its
gradient, as in GuidedQuant (Kim et al. 2025, arXiv:2505.07004).
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from modelkiln.quantize.gptq import damped
from modelkiln.quantize.matmul_hook import WeightId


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

    def damped_hessian(self) -> Tensor:
        """H. Damping grows as the tokens for each column get fewer, since a sample overfits.

        The sinks' share is hardly damped: they are the same in any text, and the columns can
        cancel each other's errors on them exactly.
        """
        share = 0.01 + 0.5 * len(self.hessian) / max(1, int(self.tokens))
        sinks = self.sink_inputs.T @ self.sink_inputs
        return damped(self.hessian, share) + sinks + torch.diag(1e-3 * sinks.diagonal())

    @classmethod
    def unseen(cls, rows: int, columns: int, device: torch.device) -> Self:
        """For an expert that no token reached, or a table of positions: all columns are alike."""
        hessian = 1e-6 * torch.eye(columns, device=device)
        return cls(hessian, hessian[:0], hessian.new_full((rows,), 1 / rows), torch.tensor(0))

    def save(self, folder: Path, weight_id: WeightId) -> None:
        # As correlations they fit half precision, which halves the disk needed.
        sizes = self.hessian.diagonal().sqrt().clamp(min=1e-18)
        halved = {"hessian": (self.hessian / sizes / sizes[:, None]).half(), "sizes": sizes}
        parts = {name: part.cpu().contiguous() for name, part in (vars(self) | halved).items()}
        save_file(parts, _file(folder, weight_id))

    @classmethod
    def load(cls, folder: Path, weight_id: WeightId, device: torch.device) -> Self | None:
        if not _file(folder, weight_id).is_file():
            return None
        parts = load_file(_file(folder, weight_id), str(device))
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
        self.sizes, self.squares = self.sizes + sizes.sum(), self.squares + sizes @ sizes
        self.tokens += len(inputs)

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
        )
