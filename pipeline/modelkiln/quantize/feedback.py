"""Error feedback through a Hessian's LDL factors: LDLQ (Chee et al. 2023, arXiv:2307.13304).

With H = M' D M, and M unit lower triangular, errors e cost sum(D * (M @ e) ** 2). So each weight
is best rounded to where it cancels the errors before it. This gives what GPTQ's inverse Hessian
does, for a quarter of the arithmetic.
"""

import torch
from torch import Tensor


def damped(hessian: Tensor, share: float) -> Tensor:
    """Shrinks the correlations, which a sample overstates, and keeps unused channels finite."""
    diagonal, result = hessian.diagonal(), hessian.clone()
    floor = 1e-3 * diagonal.median() + 1e-7 * diagonal.mean() + 1e-30
    result.diagonal().add_(share * diagonal + floor)
    return result


def _factor(hessian: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """M and D, the second up to a scale. Cholesky's factor has this form in the reverse order."""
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
    """For weights that are rounded in `order`, a panel of them at a time."""

    def __init__(self, hessian: Tensor, order: Tensor, panel: int) -> None:
        self.order = order
        self.panels = [slice(start, start + panel) for start in range(0, len(order), panel)]
        self._factor, self.costs = _factor(hessian, order)
        for part in self.panels:
            block = self._factor[part, part]
            identity = torch.eye(len(block), device=block.device)
            block.copy_(torch.linalg.solve_triangular(block, identity, upper=False))

    def within(self, panel: slice) -> Tensor:
        """[j, i] is how much of weight i's rounding error weight j takes on."""
        return self._factor[panel, panel]

    def targets(self, panel: slice, weights: Tensor, errors: Tensor) -> Tensor:
        """The panel's weights, moved to make up for the errors of the panels before it.

        Both are [order, any]. An error is a weight less the value that it was given.
        """
        if not panel.start:
            return weights[panel].clone()
        passed_on = self._factor[panel, : panel.start] @ errors[: panel.start]
        return torch.addmm(weights[panel], self.within(panel), passed_on)
