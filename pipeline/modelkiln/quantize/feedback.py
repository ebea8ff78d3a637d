"""Error feedback through a Hessian's LDL factors: LDLQ (Chee et al. 2023, arXiv:2307.13304).

With H = M' D M, and M unit lower triangular, errors e cost sum(D * (M @ e) ** 2). So each weight
is best rounded to where it cancels the errors before it. This gives what GPTQ's inverse Hessian
does, for a quarter of the arithmetic.
"""

import torch
from torch import Tensor

from modelkiln.quantize.products import product

# Chosen on held-out text, at widths from 576 to 8,192.
_DAMPING = 4


def damping(columns: int, tokens: int, least: float) -> float:
    """Returns the share of its diagonal to add to a sampled Hessian.

    A sample overstates correlations, the more so the fewer tokens it has for each column.
    """
    return least + _DAMPING * columns / max(1, tokens)


def shrunk(moments: Tensor, tokens: int, least: float) -> Tensor:
    """Shrinks a Hessian's off-diagonal entries by 1 + its `damping`, in place.

    A small floor keeps unused channels from causing a division by zero.
    """
    diagonal, share = moments.diagonal(), damping(len(moments), tokens, least)
    diagonal += share * diagonal + 1e-3 * diagonal.median() + 1e-7 * diagonal.mean() + 1e-30
    return moments.div_(1 + share)


def _factor(hessian: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Factors the Hessian, permuted by `order`, as M' D M. Returns M and D.

    D is in units of the Hessian's largest diagonal entry. Cholesky's factorization gives this form
    when it is done in the reverse order.
    """
    backward = order.flip(0)
    correlation = hessian[backward].index_select(1, backward)
    sizes = correlation.diagonal().sqrt()
    correlation.div_(sizes).div_(sizes[:, None])
    for extra in (0, 0.01, 0.1, 1):
        correlation.diagonal().add_(extra)
        lower, failed = torch.linalg.cholesky_ex(correlation)
        if not failed:
            break
    else:
        lower = torch.eye(len(order), device=order.device)
    upper = lower.T.mul_(sizes / sizes.max())
    pivots = upper.diagonal().clone()
    return upper.div_(pivots[:, None]).flip(0, 1).contiguous(), pivots.flip(0).square()


class ErrorFeedback:
    """Passes rounding errors on to later weights, which are rounded in `order`, panel by panel."""

    def __init__(self, hessian: Tensor, order: Tensor, panel: int) -> None:
        self.order, self._unit = order, hessian.diagonal().max()
        self.panels = [slice(start, start + panel) for start in range(0, len(order), panel)]
        self._factor, self.costs = _factor(hessian, order)
        for part in self.panels:
            block = self._factor[part, part]
            identity = torch.eye(len(block), device=block.device)
            block.copy_(torch.linalg.solve_triangular(block, identity, upper=False))

    def within(self, panel: slice) -> Tensor:
        """Returns a panel's feedback: [j, i] is the share of weight i's error that j takes on."""
        return self._factor[panel, panel]

    def targets(self, panel: slice, weights: Tensor, errors: Tensor) -> Tensor:
        """Returns a panel's weights, adjusted to make up for the errors of earlier panels.

        `weights` and `errors` are [order, any]. An error is a weight minus its quantized value.
        """
        if not panel.start:
            return weights[panel].clone()
        passed_on = self._factor[panel, : panel.start] @ errors[: panel.start]
        return torch.addmm(weights[panel], self.within(panel), passed_on)

    def solve(self, rows: Tensor) -> Tensor:
        """Returns rows [any, columns] times the Hessian's inverse, by two sweeps through M."""
        values = rows.T.index_select(0, self.order).div_(self._unit)
        for panel in reversed(self.panels):
            later = slice(panel.stop, None)
            values[panel] -= product(self._factor[later, panel].T, values[later])
            values[panel] = self.within(panel).T @ values[panel]
        values /= self.costs[:, None]
        for panel in self.panels:
            values[panel] -= product(self._factor[panel, : panel.start], values[: panel.start])
            values[panel] = self.within(panel) @ values[panel]
        return values.index_select(0, self.order.argsort()).T
