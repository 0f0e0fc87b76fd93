"""Taylor saliency and a knapsack on the cost, in many small cuts (HALP; Shen et al., 2022)."""

import numpy as np
import torch
from torch import Tensor

from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.schedules.masking import Schedule
from secateurs._papers.units import Units
from secateurs._train.state import TrainState


class Halp(Schedule):
    saliency: Tensor

    def __init__(
        self, state: TrainState, units: Units, cost_targets: CostTargets, *, cuts: int = 30
    ) -> None:
        super().__init__(state, units, cost_targets)
        self._cuts = cuts
        self.register_buffer("saliency", torch.zeros(units.count, dtype=torch.float64))

    def importance(self) -> np.ndarray:
        return self.saliency.numpy()

    def before_update(self, done: float) -> None:
        # This is the gradient at each gate. After a ReLU it equals the paper's BatchNorm terms.
        products = {name: p * p.grad for name, p in self.tensors.items() if p.grad is not None}
        readers = [axis for axis in self.units.readers if axis.name in products]
        gradients = self.units.total(readers, lambda axis: axis.rows(products).sum(1))
        self.saliency += torch.from_numpy(np.abs(gradients))
        if progress := self.state.milestone(done, self._cuts):
            self.close(self.cost_targets.best(self.importance() * self.alive.numpy(), progress))
            self.saliency /= 2  # not to 0, since a short run has few batches between cuts
