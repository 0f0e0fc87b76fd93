"""What all schedules share: a gate on every unit, in the weights that read it."""

import numpy as np
import torch
from torch import Tensor

from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.units import Units
from secateurs._train.state import Recipe, TrainState


class Schedule(Recipe):
    """By the end of its steps, the units that are alive should fit the cost_targets."""

    alive: Tensor

    def __init__(self, state: TrainState, units: Units, cost_targets: CostTargets) -> None:
        super().__init__(state)
        self.units, self.cost_targets = units, cost_targets
        self.tensors: dict[str, Tensor] = dict(state.student.named_parameters())
        self.register_buffer("alive", torch.ones(units.count, dtype=torch.bool))

    def gates(self, done: float) -> Tensor:
        return self.alive.float()

    def merit(self) -> np.ndarray:
        """At least 0 for each unit. It settles what the measured budget leaves open."""
        return np.zeros(self.units.count)

    def weights(self, done: float) -> dict[str, Tensor]:
        return self._gated(self.gates(done))

    def close(self, alive: np.ndarray) -> None:
        self.alive &= torch.from_numpy(self.state.config.processes.broadcast(alive))

    def finish(self) -> np.ndarray:
        """Leaves the closed units' columns at zero, and returns a score for every unit."""
        merit = self.merit() / max(self.merit().mean(), 1e-30)
        for name, weight in self._gated(self.alive.float()).items():
            self.tensors[name].copy_(weight)
        return np.where(self.alive, 1 + merit, 1e-6 * merit)

    def _gated(self, gates: Tensor) -> dict[str, Tensor]:
        gated: dict[str, Tensor] = {}
        for place in self.units.readers:
            weight = gated.get(place.name, self.tensors[place.name])
            gated[place.name] = weight * place.spread(gates, weight, 1)
        return gated
