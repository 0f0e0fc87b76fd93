"""Holding a masked model's zeros at zero."""

from secateurs._train.state import Recipe, TrainState


class KeepZeros(Recipe):
    def __init__(self, state: TrainState) -> None:
        super().__init__(state)
        self._zeros = [(each, each == 0) for each in state.student.parameters() if each.ndim > 1]

    def after_update(self, done: float) -> None:
        for weight, zeros in self._zeros:
            weight.masked_fill_(zeros, 0)
