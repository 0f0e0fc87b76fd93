"""The change of one layer's weights that best explains its error, by ridge regression.

The penalty shrinks towards no change. Its strength is chosen on validation rows, and if no
strength helps there, the layer stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

import torch
from torch import Tensor

from secateurs._fit.moments import Gram, column_scales, damped_cholesky, with_constant
from secateurs._fit.precision import exact_products

_RIDGES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.02, 3e-3, 1e-4)  # relative to each column's variance
# Above this many weights, the strength is chosen on evenly spaced outputs, since each try costs
# two products with all that it looks at.
_MOST_WEIGHTS_TO_TRY_WHOLE, _OUTPUTS_TO_TRY = 2**23, 256


@dataclass
class Fold:
    """The normal equations of some rows: X^T X and X^T errors, where X has a column of ones."""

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


class _GramInputs:
    """Standardised inputs, held as their Gram matrix. They are centred if there is a bias."""

    def __init__(self, gram: Tensor, with_offset: bool) -> None:
        self.per_count = with_offset / gram[:, -1:, -1:].clamp_min(1e-30)
        self.mean = gram[:, :-1, -1:] * self.per_count
        centred = torch.baddbmm(gram[:, :-1, :-1], self.mean, gram[:, -1:, :-1], alpha=-1)
        self.scales = column_scales(centred.diagonal(dim1=1, dim2=2))[:, :, None]
        self._correlation = centred.div_(self.scales).div_(self.scales.mT)

    def solver(self, ridge: float) -> Callable[[Tensor], Tensor]:
        return partial(torch.cholesky_solve, input2=damped_cholesky(self._correlation, ridge))


class _RowInputs:
    """Standardised inputs, held as rows where those are few. The solution lies in their span."""

    def __init__(self, rows: Tensor, with_offset: bool) -> None:
        constant = rows[:, :, -1:]
        self.per_count = with_offset / (constant.mT @ constant).clamp_min(1e-30)
        self.mean = rows[:, :, :-1].mT @ constant * self.per_count
        centred = torch.baddbmm(rows[:, :, :-1], constant, self.mean.mT, alpha=-1)
        self.scales = column_scales(torch.linalg.vector_norm(centred, dim=1).square())[:, :, None]
        centred /= self.scales.mT
        values, vectors = torch.linalg.eigh((centred @ centred.mT).double())
        self._values = values.float().clamp_min(0)[:, :, None]
        lengths = (self._values + 1e-6 * self._values[:, -1:]).clamp_min(1e-30).sqrt()
        self._basis = vectors.float().mT @ centred / lengths

    def solver(self, ridge: float) -> Callable[[Tensor], Tensor]:
        return lambda rhs: self._basis.mT @ (self._basis @ rhs / (self._values + ridge))


class Fit:
    """A ridge solution. Its changes are (groups, columns + 1, outputs), with the bias last."""

    def __init__(self, inputs: _GramInputs | _RowInputs, cross: Tensor, ridge: float) -> None:
        self._inputs, self._cross, self._ridge = inputs, cross, ridge
        self._solve = inputs.solver(ridge)

    @cached_property
    def change(self) -> Tensor:
        return self.step(self._cross, torch.zeros_like(self._cross))

    @exact_products()
    def step(self, cross: Tensor, so_far: Tensor) -> Tensor:
        """Return the further change, given the inputs' products with the remaining errors."""
        inputs = self._inputs
        rhs = (cross[:, :-1] - inputs.mean * cross[:, -1:]) / inputs.scales
        rhs -= self._ridge * inputs.scales * so_far[:, :-1]
        step = self._solve(rhs) / inputs.scales
        return torch.cat([step, cross[:, -1:] * inputs.per_count - inputs.mean.mT @ step], 1)


def fit_to_gram(gram: Tensor, cross: Tensor, with_offset: bool, ridge: float) -> Fit:
    return Fit(_GramInputs(gram, with_offset), cross, ridge)


@exact_products()
def best_fit(training: Fold, validation: Fold, with_offset: bool) -> Fit | None:
    """Return the fit that lowers the validation error most, or None if none lowers it."""
    if training.cross is None or validation.cross is None:
        return None
    training_rows, validation_rows = training.gram.rows(), validation.gram.rows()
    inputs = (
        _GramInputs(training.gram.total(), with_offset)
        if training_rows is None
        else _RowInputs(training_rows, with_offset)
    )
    factors = (
        [validation.gram.total()]
        if validation_rows is None
        else [validation_rows.mT, validation_rows]
    )

    is_large = training.cross.numel() > _MOST_WEIGHTS_TO_TRY_WHOLE
    stride = max(training.cross.shape[2] // _OUTPUTS_TO_TRY, 1) if is_large else 1
    tried, held_out = training.cross[..., ::stride], validation.cross[..., ::stride]

    # The gain has one peak, so the search stops when it falls.
    best, best_gain = None, 0.0
    for ridge in _RIDGES:
        fit = Fit(inputs, training.cross, ridge)
        change = fit.step(tried, torch.zeros_like(tried)) if stride > 1 else fit.change
        moved = reduce(lambda right, left: left @ right, factors[::-1], change)
        if not (gain := (change * (2 * held_out - moved)).sum().item()) > best_gain:
            break
        best, best_gain = fit, gain
    return best
