"""The change of one layer's weights that best explains its error, by ridge regression.

The ridge pulls towards no change. Its strength is chosen on rows that the fit has not seen, and
when no strength helps there, the layer stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from secateurs._calibrate.moments import Gram, column_scales, damped_cholesky, with_constant

_RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.02, 3e-3, 1e-4)  # relative to each column's own spread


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


class _Summed:
    """Inputs by their Gram matrix: centred if the layer has an offset, and of equal spread."""

    def __init__(self, gram: Tensor, with_offset: bool) -> None:
        self.per_count = with_offset / gram[:, -1:, -1:].clamp_min(1e-30)
        self.mean = gram[:, :-1, -1:] * self.per_count
        spread = torch.baddbmm(gram[:, :-1, :-1], self.mean, gram[:, -1:, :-1], alpha=-1)
        self.scales = column_scales(spread.diagonal(dim1=1, dim2=2))[:, :, None]
        self._correlation = spread.div_(self.scales).div_(self.scales.mT)

    def solver(self, ridge: float) -> Callable[[Tensor], Tensor]:
        return partial(torch.cholesky_solve, input2=damped_cholesky(self._correlation, ridge))


class _Few:
    """The same by the rows themselves, where they are few. Any change lies in their span."""

    def __init__(self, rows: Tensor, with_offset: bool) -> None:
        constant = rows[:, :, -1:]
        self.per_count = with_offset / (constant.mT @ constant).clamp_min(1e-30)
        self.mean = rows[:, :, :-1].mT @ constant * self.per_count
        spread = torch.baddbmm(rows[:, :, :-1], constant, self.mean.mT, alpha=-1)
        self.scales = column_scales(torch.linalg.vector_norm(spread, dim=1).square())[:, :, None]
        spread /= self.scales.mT
        values, vectors = torch.linalg.eigh((spread @ spread.mT).double())
        self._values = values.float().clamp_min(0)[:, :, None]
        lengths = (self._values + 1e-6 * self._values[:, -1:]).clamp_min(1e-30).sqrt()
        self._basis = vectors.float().mT @ spread / lengths

    def solver(self, ridge: float) -> Callable[[Tensor], Tensor]:
        return lambda pull: self._basis.mT @ (self._basis @ pull / (self._values + ridge))


class Fit:
    """Changes are (groups, columns + 1, outputs), with the change of the offset last."""

    def __init__(self, inputs: _Summed | _Few, cross: Tensor, ridge: float) -> None:
        self._inputs, self._cross, self._ridge = inputs, cross, ridge
        self._solve = inputs.solver(ridge)

    @cached_property
    def change(self) -> Tensor:
        return self.step(self._cross, torch.zeros_like(self._cross))

    def step(self, cross: Tensor, so_far: Tensor) -> Tensor:
        """The further change, given the inputs' products with the errors that remain."""
        inputs = self._inputs
        pull = (cross[:, :-1] - inputs.mean * cross[:, -1:]) / inputs.scales
        pull -= self._ridge * inputs.scales * so_far[:, :-1]
        step = self._solve(pull) / inputs.scales
        return torch.cat([step, cross[:, -1:] * inputs.per_count - inputs.mean.mT @ step], 1)


def best_fit(fitting: Fold, checking: Fold, with_offset: bool) -> Fit | None:
    if fitting.cross is None or checking.cross is None:
        return None
    seen, unseen = fitting.gram.rows(), checking.gram.rows()
    inputs = _Summed(fitting.gram.total(), with_offset) if seen is None else _Few(seen, with_offset)
    factors = [checking.gram.total()] if unseen is None else [unseen.mT, unseen]

    # The gain has one peak, so the search stops when it falls.
    best, most = None, 0.0
    for ridge in _RIDGES:
        fit = Fit(inputs, fitting.cross, ridge)
        moved = reduce(lambda right, left: left @ right, factors[::-1], fit.change)
        if not (gain := (fit.change * (2 * checking.cross - moved)).sum().item()) > most:
            break
        best, most = fit, gain
    return best
