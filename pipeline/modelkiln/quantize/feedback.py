"""Error feedback through a Hessian's LDL factors: LDLQ (Chee et al. 2023, arXiv:2307.13304).

With H = M' D M, and M unit lower triangular, errors e cost sum(D * (M @ e) ** 2). So each weight
is best rounded to where it cancels the errors before it. This gives what GPTQ's inverse Hessian
does, for a quarter of the arithmetic.
"""

import torch
from scipy.linalg.lapack import spotrf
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


def _cholesky(matrix: Tensor) -> Tensor | None:
    """Returns the upper Cholesky factor, or None unless the matrix is positive definite."""
    if matrix.device.type != "cpu":
        upper, failed = torch.linalg.cholesky_ex(matrix, upper=True)
    else:
        # SciPy's OpenBLAS takes about half the time of torch's MKL on AMD processors.
        lower, failed = spotrf(matrix.numpy().T, lower=True)
        upper = torch.from_numpy(lower.T)
    return None if failed or upper.diagonal().isnan().any() else upper


def _factor(hessian: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Factors the Hessian, permuted by `order`, as M' D M. Returns M and D.

    D is in units of the Hessian's largest diagonal entry. Cholesky's factorization gives this form
    when it is done in the reverse order.
    """
    backward = order.flip(0)
    correlation = hessian[backward].gather(1, backward.expand_as(hessian))
    sizes = correlation.diagonal().sqrt()
    correlation.div_(sizes).div_(sizes[:, None])
    for extra in (0, 0.01, 0.1, 1):
        correlation.diagonal().add_(extra)
        if (upper := _cholesky(correlation)) is not None:
            break
    else:
        upper = torch.eye(len(order), device=order.device)
    pivots = upper.mul_(sizes / sizes.max()).diagonal().clone()
    return upper.div_(pivots[:, None]).flip(0, 1), pivots.flip(0).square()


class ErrorFeedback:
    """Passes rounding errors on to later weights, which are rounded in `order`, panel by panel.

    The products between panels are made in `dtype`. They are corrections, so they need few digits.
    """

    def __init__(
        self, hessian: Tensor, order: Tensor, panel: int, dtype: torch.dtype = torch.float32
    ) -> None:
        self.order, self.dtype, self._unit = order, dtype, hessian.diagonal().max()
        self.panels = [slice(start, start + panel) for start in range(0, len(order), panel)]
        factor, self.costs = _factor(hessian, order)
        self._within, self._earlier = {}, {}
        for part in self.panels:
            block = factor[part, part]
            identity = torch.eye(len(block), device=block.device)
            self._within[part.start] = torch.linalg.solve_triangular(block, identity, upper=False)
            self._earlier[part.start] = factor[part, : part.start].to(dtype, copy=True)

    def within(self, panel: slice) -> Tensor:
        """Returns a panel's feedback: [j, i] is the share of weight i's error that j takes on."""
        return self._within[panel.start]

    def _passed_on(self, panel: slice, errors: Tensor) -> Tensor:
        return product(self._earlier[panel.start], errors[: panel.start]).float()

    def targets(self, panel: slice, weights: Tensor, errors: Tensor) -> Tensor:
        """Returns a panel's weights, adjusted to make up for the errors of earlier panels.

        `weights` and `errors` are [order, any]. An error is a weight minus its quantized value.
        """
        return torch.addmm(weights[panel], self.within(panel), self._passed_on(panel, errors))

    def solve(self, rows: Tensor) -> Tensor:
        """Returns rows [any, columns] times the Hessian's inverse, by two sweeps through M."""
        values = rows.T.contiguous().index_select(0, self.order).div_(self._unit)
        solved = torch.empty_like(values, dtype=self.dtype)
        for panel in reversed(self.panels):
            later = [each[:, panel] for start, each in self._earlier.items() if start > panel.start]
            if later:
                values[panel] -= product(torch.cat(later).T, solved[panel.stop :])
            solved[panel] = values[panel] = self.within(panel).T @ values[panel]
        values /= self.costs[:, None]
        for panel in self.panels:
            values[panel] -= self._passed_on(panel, solved)
            solved[panel] = values[panel] = self.within(panel) @ values[panel]
        return values.index_select(0, self.order.argsort()).T
