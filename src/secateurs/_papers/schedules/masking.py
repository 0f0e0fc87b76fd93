"""The base of all schedules: a gate on every unit, applied to the weights that read it."""

import numpy as np
import torch
from torch import Tensor

from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.units import Units
from secateurs._train.state import Recipe, TrainState


class Schedule(Recipe):
    """A recipe that closes units' gates while it trains, until the open ones meet the budget."""

    alive: Tensor

    def __init__(self, state: TrainState, units: Units, cost_targets: CostTargets) -> None:
        super().__init__(state)
        self.units, self.cost_targets = units, cost_targets
        self.tensors: dict[str, Tensor] = dict(state.student.named_parameters())
        self.register_buffer("alive", torch.ones(units.count, dtype=torch.bool))

    def gates(self, done: float) -> Tensor:
        return self.alive.float()

    def importance(self) -> np.ndarray:
        """Return a non-negative score for each unit, which orders the open and the closed ones."""
        return np.zeros(self.units.count)

    def weights(self, done: float) -> dict[str, Tensor]:
        return self._gated(self.gates(done))

    def close(self, alive: np.ndarray) -> None:
        """Close the gates of all units but `alive`, as the first process gives it."""
        self.alive &= torch.from_numpy(self.state.config.processes.broadcast(alive))

    def finish(self) -> np.ndarray:
        """Set the closed units' columns to zero, and return a score for every unit."""
        scores = self.importance() / max(self.importance().mean(), 1e-30)
        for name, weight in self._gated(self.alive.float()).items():
            self.tensors[name].copy_(weight)
        return np.where(self.alive, 1 + scores, 1e-6 * scores)

    def _gated(self, gates: Tensor) -> dict[str, Tensor]:
        gated: dict[str, Tensor] = {}
        for axis in self.units.readers:
            weight = gated.get(axis.name, self.tensors[axis.name])
            gated[axis.name] = weight * axis.spread(gates, weight, 1)
        return gated
