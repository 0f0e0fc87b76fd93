"""Keeping the weights that do best on held-out examples."""

import math
from functools import partial

from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.models import named_tensors
from secateurs._data.spool import Spool
from secateurs._evaluate.drop import measure_drop
from secateurs._train.losses import output_loss
from secateurs._train.state import Recipe, TrainState


class BestCheckpoint:
    """It goes by the loss, but refuses weights whose metric is worse than at the start."""

    def __init__(self, state: TrainState, recipes: list[Recipe]) -> None:
        self._lesson, self._recipes = state, recipes
        self._held_out = state.config.feed.held_out
        self._expected = Spool.of(batch.call.outputs(state.teacher) for batch in self._held_out)
        self._most_drop = self._drop(state.student)
        self.first_loss = self.loss = self._loss(state.student)
        self.weights = snapshot(state.student)

    def offer(self, model: nn.Module) -> bool:
        processes, loss = self._lesson.config.processes, self._loss(model)
        is_best = loss < self.loss and not self._drop(model) > self._most_drop
        if is_best := processes.broadcast(is_best):
            self.loss, self.weights = loss, snapshot(model)
        return is_best

    def _loss(self, model: nn.Module) -> float:
        total, count = 0.0, 0
        for batch, expected in zip(self._held_out, self._expected, strict=True):
            own = batch.call.outputs(model)
            loss, _ = output_loss(self._lesson, self._recipes, batch, own, expected)
            total, count = total + batch.size * loss.item(), count + batch.size
        return math.inf if math.isnan(total) else total / count

    def _drop(self, model: nn.Module) -> float:
        theirs, own = (partial(Call.outputs, model=m) for m in (self._lesson.teacher, model))
        return measure_drop(theirs, own, self._held_out, None).drop


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in named_tensors(model).items()}


def restore(model: nn.Module, weights: dict[str, Tensor]) -> None:
    for name, tensor in named_tensors(model).items():
        if name in weights and weights[name].shape == tensor.shape:  # caches come and go
            tensor.data.copy_(weights[name])
