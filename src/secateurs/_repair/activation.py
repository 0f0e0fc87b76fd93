"""Improving a linear fit by leaving out the errors that the following activation hides.

Where a ReLU is off in both models, a layer may be as wrong as it likes. Each round weighs every
error by how much of it shows, and takes a step with the linear fit's own factorised Gram matrix.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from secateurs._repair.response import Response
from secateurs._repair.ridge import Fit
from secateurs._repair.samples import RowSample

_ROUNDS = 3
_STEP = 1.7  # the Gram matrix counts the hidden rows too, so its steps are short; 2 would diverge


def through_activation(
    fit: Fit, response: Response, fitting: Iterable[RowSample], checking: Iterable[RowSample]
) -> Tensor:
    """The rounds go on while the error falls on `checking`. Each round reads both lots once."""

    def checked_error(change: Tensor) -> float:
        return sum(torch.mul(*_gaps(each, change, response)).sum().item() for each in checking)

    change, error = fit.change, checked_error(fit.change)
    for _ in range(_ROUNDS):
        cross = torch.zeros_like(change)
        for each in fitting:
            _, showing = _gaps(each, change, response)
            cross[:, :-1].baddbmm_(each.inputs.mT, showing)
            cross[:, -1] += showing.sum(1)
        further = change + _STEP * fit.step(cross, change)
        if not (lower := checked_error(further)) < error:
            break
        change, error = further, lower
    return change


def _gaps(in_batch: RowSample, change: Tensor, response: Response) -> tuple[Tensor, Tensor]:
    """The errors that remain, and the same weighted by their rows and by how much of them shows."""
    assert in_batch.levels is not None
    moved = torch.baddbmm(change[:, -1:], in_batch.inputs, change[:, :-1])
    gap = in_batch.errors - moved
    showing = response.visibility(in_batch.levels.addcmul(response.gain, moved), gap)
    return gap, showing.mul_(gap).mul_(in_batch.weight[:, None])
