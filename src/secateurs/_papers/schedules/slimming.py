"""Sparsity training of the norms' scales with soft masks, in rounds (Zhang et al., 2021)."""

import bisect

import numpy as np
import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._papers.criteria.weights import gamma
from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.schedules.masking import Schedule
from secateurs._papers.units import Units
from secateurs._train.state import StepContext, TrainState, lr_factor

_SOFT_MASKS = 4  # in each round
_LEAST_UNITS = 2


def soft_mask(scales: np.ndarray) -> np.ndarray:
    """Return a factor for each scale: 0.1 if it is below a fifth of the mean, or else 1."""
    return np.where(abs(scales) < abs(scales).mean() / 5, 0.1, 1)


class Slimming(Schedule):
    def __init__(
        self,
        state: TrainState,
        units: Units,
        cost_targets: CostTargets,
        *,
        penalty: float = 1e-4,
        rounds: int = 3,
    ) -> None:
        super().__init__(state, units, cost_targets)
        if not units.scales:
            raise SecateursError("it needs a model with norms, such as BatchNorm")
        self._penalty, self._rounds = penalty, rounds
        self._has_scale = gamma(units, self.tensors) > 0

    def importance(self) -> np.ndarray:
        """Score units by filter size times norm scale, or times the mean scale without a norm."""
        sizes = self.units.mean(self.units.filters, lambda p: p.rows(self.tensors).abs().mean(1))
        scales = gamma(self.units, self.tensors)
        return sizes * np.where(self._has_scale, scales, scales[self._has_scale].mean())

    def penalty(self, step: StepContext) -> Tensor | float:
        total = sum(self.tensors[axis.name].abs().sum() for axis in self.units.scales)
        return self._penalty * lr_factor(step.done) * total

    def after_update(self, done: float) -> None:
        if progress := self.state.milestone(done, self._rounds):
            self._cut(progress)
        elif self.state.milestone(done, self._rounds * _SOFT_MASKS):
            factors, live = np.ones(self.units.count), self.alive.numpy() & self._has_scale
            factors[live] = soft_mask(gamma(self.units, self.tensors)[live])
            for axis in (*self.units.scales, *self.units.shifts):
                weight = self.tensors[axis.name]
                weight *= axis.spread(torch.from_numpy(factors), weight, 1)

    def _cut(self, progress: float) -> None:
        """Close the network's least important units, until the cost has made that progress."""
        scores = self.importance() * self.alive.numpy()
        for group in self.units.by_group(scores):
            group[np.argsort(group)[-_LEAST_UNITS:]] = np.inf
        levels = np.unique(scores)
        first = bisect.bisect(
            levels[:-1], progress, key=lambda x: self.cost_targets.progress(scores >= x)
        )
        self.close(scores >= levels[first])
