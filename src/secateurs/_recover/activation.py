"""Improving a linear fit by leaving out the errors that the following activation hides.

Where a ReLU is off in both models, a layer may be as wrong as it likes. Each round weighs every
error by how much of it shows, and takes a step with the linear fit's own factorised Gram matrix.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from secateurs._recover.response import Response
from secateurs._recover.ridge import Fit
from secateurs._recover.witness import Evidence

_ROUNDS = 3
_STEP = 1.7  # the Gram matrix counts the hidden rows too, so its steps are short; 2 would diverge


def through_activation(fit: Fit, response: Response, evidence: Iterable[Evidence]) -> Tensor:
    """`evidence` is read once in each round."""
    change = fit.change
    for _ in range(_ROUNDS):
        cross = torch.zeros_like(change)
        for each in evidence:
            assert each.levels is not None
            moved = torch.baddbmm(change[:, -1:], each.inputs, change[:, :-1])
            gap = each.errors - moved
            gap *= response.visibility(each.levels.addcmul(response.gain, moved), gap)
            gap *= each.weight[:, None]
            cross[:, :-1].baddbmm_(each.inputs.mT, gap)
            cross[:, -1] += gap.sum(1)
        change = change + _STEP * fit.step(cross, change)
    return change
