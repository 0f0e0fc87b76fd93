"""Agreement with the average of the student's own weights (Su et al., 2021)."""

from torch import Tensor

from secateurs._train.norms import norm_buffers
from secateurs._train.objective import class_scores, main_error
from secateurs._train.state import Recipe, Step, TrainState


class MeanTeacher(Recipe):
    def __init__(self, state: TrainState, *, weight: float = 2.0) -> None:
        super().__init__(state)
        self._weight = weight

    def penalty(self, step: Step) -> Tensor | float:
        """It starts after a quarter of the steps, and has its full weight from half of them."""
        if (ramp := min(1, 4 * step.done - 1)) <= 0:
            return 0
        state = self.state
        for mean, newest in zip(*map(norm_buffers, (state.average, state.student)), strict=True):
            mean.copy_(newest.detach())
        # Answers for each position would not line up under another augmentation.
        is_whole = state.task.name in ("classification", "multilabel")
        call = state.varied(step.batch.call) if is_whole else step.call
        averaged = call.outputs(state.average)
        if (scores := class_scores(state.task, step.outputs, averaged, step.batch)) is None:
            return self._weight * ramp * main_error(step.outputs, averaged, call)
        gaps = scores.student.softmax(1) - scores.teacher.softmax(1)
        return self._weight * ramp * gaps.square().sum(1).mean()
