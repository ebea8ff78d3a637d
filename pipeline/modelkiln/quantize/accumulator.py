"""Sums a matrix's `HessianStats` from its inputs and the gradients that come back to it."""

import torch
from torch import Tensor

from modelkiln.quantize.activation_rounding import ACTIVATION_BLOCKS, rounding_losses
from modelkiln.quantize.codecs.base import divided
from modelkiln.quantize.hessian import HessianStats
from modelkiln.quantize.products import product

# Rounding is tried on one token of so many.
_ROUNDED_TOKENS = 8
_PANEL = 512
_COLUMNS_PER_SHARED_TOKEN = 8
# A block of outputs holds whole attention heads. A taller matrix is a vocabulary or an MLP's.
_OUTPUT_BLOCK, _MOST_OUTPUTS = 256, 8192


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
        """Adds tokens' inputs [tokens, columns], weighted by their gradients [tokens, rows].

        If the tokens are whole windows in order, `window` is the length of one.
        """
        sizes = torch.linalg.vector_norm(gradients, dim=1).float()
        if window:
            self.sink_inputs.append(inputs[::window].float() * sizes[::window, None])
            sizes[::window] = 0
        # In theory a token weighs its gradient's size squared. That is so uneven that a few
        # tokens would stand for all, so it weighs the size itself.
        weighted = (inputs * sizes.sqrt().to(inputs.dtype)[:, None]).T.contiguous()
        # It is symmetric, so only the lower triangle is summed.
        for start in range(0, len(weighted), _PANEL):
            panel = slice(start, start + _PANEL)
            self.hessian[start:, panel] += product(weighted[start:], weighted[panel].T)
        self.row_weights += ((sizes > 0).to(gradients.dtype) @ gradients.square()).float()
        if len(self.output_blocks):
            evened = gradients * divided(sizes.sqrt(), sizes).to(gradients.dtype)[:, None]
            evened = torch.nn.functional.pad(evened, (0, -evened.shape[1] % _OUTPUT_BLOCK))
            runs = evened.view(len(evened), -1, _OUTPUT_BLOCK).transpose(0, 1)
            self.output_blocks += runs.mT @ runs
        self.sizes, self.squares = self.sizes + sizes.sum(), self.squares + sizes @ sizes
        self.tokens += len(inputs)

    def add_rounding(self, inputs: Tensor, gradients: Tensor, window: int | None) -> None:
        """Adds the loss from rounding a sample of the inputs, given the gradients that reach them.

        Attention sinks are too unlike other tokens to be sampled, so each of them counts.
        """
        every = _ROUNDED_TOKENS if window else 1
        sample = slice(every - 1, None, every)
        self.rounding_losses += every * rounding_losses(inputs[sample], gradients[sample])
        if window:
            self.rounding_losses += rounding_losses(inputs[::window], gradients[::window])

    def add_lookups(self, gradients: Tensor, rows: Tensor) -> None:
        """Adds an embedding's lookups: the rows that were read, and their gradients."""
        self.looked_up = self.looked_up + gradients.T @ gradients
        self.row_weights += torch.bincount(rows, minlength=len(self.row_weights))
        self.tokens += len(rows)

    @staticmethod
    def share_among(experts: list["HessianAccumulator"]) -> None:
        """Adds some tokens' worth of the layer's mean Hessian to each expert's.

        That hardly changes a busy expert, and stands in for one that few tokens or none reached.
        """
        hessian, sizes, squares = (
            sum(getattr(expert, part) for expert in experts)
            for part in ("hessian", "sizes", "squares")
        )
        row_weight = sum(expert.row_weights.mean() for expert in experts)
        added = len(experts[0].hessian) // _COLUMNS_PER_SHARED_TOKEN
        share = added / max(1, sum(expert.tokens for expert in experts))
        for expert in experts:
            expert.hessian.add_(hessian, alpha=share)
            expert.row_weights += share * row_weight
            expert.sizes = expert.sizes + share * sizes
            expert.squares = expert.squares + share * squares
            expert.tokens += added

    def stats(self, all_tokens: int) -> HessianStats:
        half_mean = 0.5 / all_tokens
        hessian = self.hessian.tril().add_(self.hessian.tril(-1).T)
        hessian *= self.squares / self.sizes.clamp(min=1e-30)
        row_weights = self.row_weights + 1e-30
        return HessianStats(
            hessian=hessian.add_(self.looked_up).mul_(half_mean),
            sink_inputs=torch.cat(self.sink_inputs) * half_mean**0.5,
            row_weights=row_weights / row_weights.sum(),
            tokens=torch.tensor(self.tokens),
            rounding_losses=half_mean * self.rounding_losses,
            output_blocks=self.output_blocks,
        )
