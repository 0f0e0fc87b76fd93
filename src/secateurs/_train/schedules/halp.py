"""Taylor saliency and a knapsack on the cost, in many small cuts (HALP; Shen et al., 2022)."""

import numpy as np
import torch
from torch import Tensor

from secateurs._allocate.goal import Goal
from secateurs._scores.units import Units
from secateurs._train.lesson import Lesson
from secateurs._train.schedules.masking import Schedule


class Halp(Schedule):
    saliency: Tensor

    def __init__(self, lesson: Lesson, units: Units, goal: Goal, *, cuts: int = 30) -> None:
        super().__init__(lesson, units, goal)
        self._cuts = cuts
        self.register_buffer("saliency", torch.zeros(units.count, dtype=torch.float64))

    def merit(self) -> np.ndarray:
        return self.saliency.numpy()

    def before_update(self, done: float) -> None:
        # The slope at a unit's gate. After a ReLU it equals the paper's sum over BatchNorm's terms.
        products = {name: p * p.grad for name, p in self.tensors.items() if p.grad is not None}
        readers = [place for place in self.units.readers if place.name in products]
        slopes = self.units.total(readers, lambda place: place.rows(products).sum(1))
        self.saliency += torch.from_numpy(np.abs(slopes))
        if progress := self.lesson.passed_mark(done, self._cuts):
            self.close(self.goal.best(self.merit() * self.alive.numpy(), progress))
            self.saliency /= 2  # not to 0, since a short run has few batches between cuts
