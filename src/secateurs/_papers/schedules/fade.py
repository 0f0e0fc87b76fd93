"""Fading out the pruned units, from the output backwards (BFRIFP; Qiu et al., 2021)."""

import math

import numpy as np
import torch
from torch import Tensor

from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.schedules.masking import Schedule
from secateurs._papers.units import Units
from secateurs._train.state import TrainState

_BY_EPOCH, _BY_LAYER, _THRESHOLD = 2, 5, 0.01
_EPOCHS = (_BY_LAYER - math.log(_THRESHOLD)) / _BY_EPOCH  # until all have faded


def fading(epoch: float, from_output: Tensor) -> Tensor:
    """Return the fading units' gates. `from_output` is the share of the layers that come later."""
    left = (_BY_LAYER * from_output - _BY_EPOCH * epoch).clamp_max(0).exp()
    return left * (left >= _THRESHOLD)


class Fade(Schedule):
    def __init__(self, state: TrainState, units: Units, cost_targets: CostTargets) -> None:
        super().__init__(state, units, cost_targets)
        self.close(cost_targets.suggested)
        last = np.zeros(units.count + 1)
        for number, axis in enumerate(units.filters, 1):
            last[axis.units] = number
        self._from_output = torch.from_numpy(1 - last[:-1] / max(len(units.filters), 1)).float()
        self._frozen = [
            (weight, axis.spread(self.alive.float(), weight, 1) == 0, weight.detach().clone())
            for axis in (*units.filters, *units.scales, *units.shifts, *units.biases)
            for weight in [self.tensors[axis.name]]
        ]

    def gates(self, done: float) -> Tensor:
        return torch.where(self.alive, 1, fading(done * _EPOCHS, self._from_output))

    def after_update(self, done: float) -> None:
        for weight, closed, values in self._frozen:
            weight.copy_(torch.where(closed, values, weight))
