"""What a matrix's errors cost: the second moment of its inputs, weighted by their gradients."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from modelkiln.quantize.gptq import damped
from modelkiln.quantize.matmul_hook import Site


@dataclass
class Moments:
    """An error D adds about sum(shares[i] * D[i] @ inputs() @ D[i]) to the mean KL divergence."""

    usual: Tensor
    """[columns, columns], from every token but the first of a window."""
    firsts: Tensor
    """[windows, columns]. First tokens are attention sinks: alike, and often enormous."""
    shares: Tensor
    """[rows], summing to one: how much of the gradient each output has."""
    tokens: Tensor

    def inputs(self) -> Tensor:
        """The fewer tokens there were for a column, the less its correlations are believed.

        The sinks' share is hardly damped: they are the same in any text, and the columns can
        cancel each other's errors on them exactly.
        """
        share = 0.01 + 0.5 * len(self.usual) / max(1, int(self.tokens))
        sinks = self.firsts.T @ self.firsts
        return damped(self.usual, share) + sinks + torch.diag(1e-3 * sinks.diagonal())

    @classmethod
    def unseen(cls, rows: int, columns: int, device: torch.device) -> Self:
        """For an expert that no token reached, or a table of positions: all columns are alike."""
        usual = 1e-6 * torch.eye(columns, device=device)
        return cls(usual, usual[:0], usual.new_full((rows,), 1 / rows), torch.tensor(0))

    def save(self, folder: Path, site: Site) -> None:
        # As correlations they fit half precision, which halves the disk needed.
        sizes = self.usual.diagonal().sqrt().clamp(min=1e-18)
        halved = {"usual": (self.usual / sizes / sizes[:, None]).half(), "sizes": sizes}
        parts = {name: part.cpu().contiguous() for name, part in (vars(self) | halved).items()}
        save_file(parts, _file(folder, site))

    @classmethod
    def load(cls, folder: Path, site: Site, device: torch.device) -> Self | None:
        if not _file(folder, site).is_file():
            return None
        parts = load_file(_file(folder, site), str(device))
        sizes = parts.pop("sizes")
        return cls(**parts | {"usual": parts["usual"].float() * sizes * sizes[:, None]})


def _file(folder: Path, site: Site) -> Path:
    return folder / f"{site.parameter}-{site.expert}.safetensors"


class Tally:
    """Sums one matrix's moments over batches of tokens."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        self.usual = torch.zeros(columns, columns, device=device)
        self.firsts = [self.usual[:0].clone()]
        self.shares = torch.zeros(rows, device=device)
        self.tokens = 0
        self.looked_up = torch.zeros(1, 1, device=device)
        self.sizes = self.squares = torch.zeros((), device=device)

    def add(self, inputs: Tensor, gradients: Tensor, window: int | None) -> None:
        """Both are [tokens, any]. `window` is its length, if they are whole windows in order."""
        sizes = torch.linalg.vector_norm(gradients, dim=1).float()
        if window:
            self.firsts.append(inputs[::window].float() * sizes[::window, None])
            sizes[::window] = 0
        # In theory a token weighs its gradient's size squared. That is so uneven that a few
        # tokens would stand for all, so it weighs the size itself.
        weighted = inputs * sizes.sqrt().to(inputs.dtype)[:, None]
        self.usual += weighted.T @ weighted
        self.shares += ((sizes > 0).to(gradients.dtype) @ gradients.square()).float()
        self.sizes, self.squares = self.sizes + sizes.sum(), self.squares + sizes @ sizes
        self.tokens += len(inputs)

    def add_lookups(self, gradients: Tensor, rows: Tensor) -> None:
        """For an embedding: the rows that were looked up, and the gradients that reached them."""
        self.looked_up = self.looked_up + gradients.T @ gradients
        self.shares += torch.bincount(rows, minlength=len(self.shares)).to(self.shares.device)
        self.tokens += len(rows)

    def moments(self, all_tokens: int) -> Moments:
        half_mean = 0.5 / all_tokens
        usual = self.usual * (self.squares / self.sizes.clamp(min=1e-30))
        shares = self.shares + 1e-30
        return Moments(
            usual=half_mean * (usual + self.looked_up),
            firsts=torch.cat(self.firsts) * half_mean**0.5,
            shares=shares / shares.sum(),
            tokens=torch.tensor(self.tokens),
        )
