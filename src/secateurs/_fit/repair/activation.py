"""Improving a linear fit by leaving out the errors that the following activation hides.

Where a ReLU is off in both models, the layer's error does not matter. Each round weights every
error by the share that passes the activation, and takes a step with the linear fit's factorisation.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from secateurs._fit.repair.response import Response
from secateurs._fit.repair.ridge import Fit
from secateurs._fit.repair.samples import RowSample, product

_ROUNDS = 3
# The Gram matrix also counts the hidden errors, so its steps are too short. 2 would diverge.
_STEP = 1.7


def through_activation(
    fit: Fit, response: Response, training: Iterable[RowSample], validation: Iterable[RowSample]
) -> Tensor:
    """Refine the fit's weight change for as long as the validation error falls, and return it."""

    def validation_error(change: Tensor) -> float:
        return sum(
            torch.mul(*_residuals(each, change, response)).sum().item() for each in validation
        )

    change, error = fit.change, validation_error(fit.change)
    for _ in range(_ROUNDS):
        cross = torch.zeros_like(change)
        for each in training:
            _, weighted = _residuals(each, change, response)
            cross[:, :-1] += product(each.inputs.mT, weighted)
            cross[:, -1] += weighted.sum(1)
        candidate = change + _STEP * fit.step(cross, change)
        if not (lower := validation_error(candidate)) < error:
            break
        change, error = candidate, lower
    return change


def _residuals(sample: RowSample, change: Tensor, response: Response) -> tuple[Tensor, Tensor]:
    """Return the remaining errors, plain and weighted by their row and by the activation."""
    assert sample.preactivations is not None
    moved = product(sample.inputs, change[:, :-1]).add_(change[:, -1:])
    residual = sample.errors - moved
    weighted = response.transmission(sample.preactivations.addcmul(response.gain, moved), residual)
    return residual, weighted.mul_(residual).mul_(sample.weight[:, None])
