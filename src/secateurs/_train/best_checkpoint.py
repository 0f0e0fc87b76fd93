"""Keeping the weights that do best on held-out examples."""

import math
from functools import partial

from torch import Tensor, nn

from secateurs._audit.drop import measure_drop
from secateurs._audit.outputs.measurements import UndefinedMetricError
from secateurs._data.calls import Call
from secateurs._data.models import named_tensors
from secateurs._data.spool import Spool
from secateurs._train.losses import output_loss
from secateurs._train.state import Recipe, TrainState


class BestCheckpoint:
    """The weights with the lowest held-out loss whose metric is no worse than at the start."""

    def __init__(self, state: TrainState, recipes: list[Recipe]) -> None:
        self._state, self._recipes = state, recipes
        self._held_out = state.config.data.held_out
        self._expected = Spool.of(batch.call.outputs(state.teacher) for batch in self._held_out)
        self._initial_drop = self._drop(state.student)
        self.first_loss = self.loss = self._loss(state.student)
        self.weights = snapshot(state.student)

    def update(self, model: nn.Module) -> bool:
        """Keep the model's weights if they are the best so far, and return whether they are."""
        processes, loss = self._state.config.processes, self._loss(model)
        is_best = loss < self.loss and not self._drop(model) > self._initial_drop
        if is_best := processes.broadcast(is_best):
            self.loss, self.weights = loss, snapshot(model)
        return is_best

    def _loss(self, model: nn.Module) -> float:
        total, count = 0.0, 0
        for batch, expected in zip(self._held_out, self._expected, strict=True):
            own = batch.call.outputs(model)
            loss, _ = output_loss(self._state, self._recipes, batch, own, expected)
            total, count = total + batch.size * loss.item(), count + batch.size
        return math.inf if math.isnan(total) else total / count

    def _drop(self, model: nn.Module) -> float:
        theirs, own = (partial(Call.outputs, model=m) for m in (self._state.teacher, model))
        try:
            return measure_drop(theirs, own, self._held_out, None).drop
        except UndefinedMetricError:
            return math.inf  # The loss alone then decides.


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in named_tensors(model).items()}


def restore(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Copy a snapshot into the model, in place."""
    for name, tensor in named_tensors(model).items():
        if name in weights and weights[name].shape == tensor.shape:  # a cache may have changed
            tensor.data.copy_(weights[name])
