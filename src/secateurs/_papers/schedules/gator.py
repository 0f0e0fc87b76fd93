"""Stochastic gates that learn against the cost (Gator; Passov et al., 2021)."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.schedules.masking import Schedule
from secateurs._papers.units import Units
from secateurs._train.state import StepContext, TrainState

_FIRST_LOGIT = 3.0
# The cost alone closes a gate once the summed learning rate is about 28: in a quarter of the run.
_RATE = 112
_WEIGHT_RANGE = 20  # the most that the logarithm of the cost's weight moves in a whole run
_ON_BUDGET_AT = 0.8


def drawn_gates(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Draw hard gates with a straight-through gradient, and return them and their soft values."""
    soft = torch.sigmoid(logits + torch.rand_like(logits).logit(1e-7))
    return (soft >= 0.5) + (soft - soft.detach()), soft


class Gator(Schedule):
    cost_weight: Tensor

    def __init__(self, state: TrainState, units: Units, cost_targets: CostTargets) -> None:
        super().__init__(state, units, cost_targets)
        self.logits = nn.Parameter(torch.full((units.count,), _FIRST_LOGIT))
        self.register_buffer("cost_weight", torch.tensor(1.0))

    def gates(self, done: float) -> Tensor:
        if self._meets_budget():
            return self.alive.float()
        gates, self._soft = drawn_gates(self.logits)
        return gates * self.alive

    def importance(self) -> np.ndarray:
        return self.logits.detach().sigmoid().numpy()

    def penalty(self, step: StepContext) -> Tensor | float:
        return 0 if self._meets_budget() else self._prices() @ (self._soft * self.alive)

    def before_update(self, done: float) -> None:
        gradients, self.logits.grad = self.logits.grad, None  # the optimizer leaves them alone
        if gradients is None or self._meets_budget():
            return
        steps, alive = self.state.config.steps, self.alive.numpy()
        # Each gate's learning rate is inverse to its unit's cost. The paper omits this step.
        self.logits.sub_((_RATE / steps * gradients / self._prices()).clamp(-1, 1))
        is_behind = self.cost_targets.progress(alive) < done / _ON_BUDGET_AT
        self.cost_weight *= math.exp((1 if is_behind else -1) * _WEIGHT_RANGE / steps)
        if (self.logits[self.alive] < 0).any():
            groups = self.units.by_group(self.importance() * alive)
            self.close(np.hstack([(each >= 0.5) | (each == each.max()) for each in groups]))

    def _prices(self) -> Tensor:
        prices = torch.from_numpy(self.cost_targets.prices(self.alive.numpy())).float()
        return self.cost_weight * prices.clamp_min(1e-12)

    def _meets_budget(self) -> bool:
        return self.cost_targets.progress(self.alive.numpy()) >= 1
