"""Taking each filter's mean out of its gradient (Yong et al., 2020; Fuhl and Kasneci, 2021)."""

from secateurs._train.features import layer_outputs
from secateurs._train.state import Recipe, TrainState


class Centralization(Recipe):
    def __init__(self, state: TrainState) -> None:
        super().__init__(state)
        hidden = [*layer_outputs(state.student, state.config.data.held_out[0].call)][:-1]
        self._weights = [
            weight
            for path in hidden
            for weight in state.student.get_submodule(path).parameters()
            if weight.ndim > 1 and weight.shape[1] > 1
        ]

    def before_update(self, done: float) -> None:
        for weight in self._weights:
            if weight.grad is not None:
                weight.grad -= weight.grad.mean([*range(1, weight.ndim)], keepdim=True)
