"""The change of one layer's weights that best explains its error, by ridge regression.

The ridge pulls towards no change. Its strength is chosen on rows that the fit has not seen, and
when no strength helps there, the layer stays as it is.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from secateurs._scores.moments import Gram, column_scales, damped_cholesky, with_constant

_RIDGES = (1e-4, 3e-3, 3e-2, 0.3, 3.0)  # relative to each column's own spread


@dataclass
class Fold:
    """Sums over rows, of the inputs with a last column of ones, and of the errors."""

    gram: Gram = field(default_factory=Gram)
    cross: Tensor | None = None

    def add(self, inputs: Tensor, errors: Tensor, weights: Tensor) -> None:
        rows = with_constant(inputs, weights)
        self.gram.add(rows)
        weighted = errors * weights.sqrt()[:, None]
        if self.cross is None:
            self.cross = rows.mT @ weighted
        else:
            self.cross.baddbmm_(rows.mT, weighted)


def best_change(fitting: Fold, checking: Fold, with_offset: bool) -> Tensor | None:
    """(groups, outputs, columns + 1), with the change of the offset last."""
    if fitting.cross is None or checking.cross is None:
        return None
    gram, unseen = fitting.gram.total(), checking.gram.total()
    problem, unseen_cross = _Problem(gram, fitting.cross, with_offset), checking.cross

    def unseen_gain(ridge: float) -> float:
        change = problem.solve(ridge)
        return (change * (2 * unseen_cross - unseen @ change)).sum().nan_to_num(-torch.inf).item()

    # The gain has one peak, so the search stops when it falls.
    best, most = None, 0.0
    for ridge in _RIDGES[::-1]:
        if (gain := unseen_gain(ridge)) > most:
            best, most = ridge, gain
        else:
            break
    if best is None:
        return None
    return _Problem(gram.add_(unseen), fitting.cross + checking.cross, with_offset).solve(best).mT


class _Problem:
    def __init__(self, gram: Tensor, cross: Tensor, with_offset: bool) -> None:
        count = gram[:, -1:, -1:].clamp_min(1e-30)
        self._mean_input = gram[:, :-1, -1:] / count * with_offset
        self._mean_error = cross[:, -1:] / count * with_offset
        spread = torch.baddbmm(gram[:, :-1, :-1], self._mean_input, gram[:, -1:, :-1], alpha=-1)
        self._scales = column_scales(spread)[:, :, None]
        self._correlation = spread.div_(self._scales).div_(self._scales.mT)
        self._cross = (cross[:, :-1] - self._mean_input * cross[:, -1:]) / self._scales

    def solve(self, ridge: float) -> Tensor:
        factor = damped_cholesky(self._correlation, ridge)
        change = torch.cholesky_solve(self._cross, factor) / self._scales
        return torch.cat([change, self._mean_error - self._mean_input.mT @ change], 1)
