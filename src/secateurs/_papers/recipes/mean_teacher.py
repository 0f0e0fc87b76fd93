"""Agreement with the average of the student's own weights (Su et al., 2021)."""

from torch import Tensor

from secateurs._train.norms import norm_buffers
from secateurs._train.objective import class_logits, main_error
from secateurs._train.state import Recipe, StepContext, TrainState


class MeanTeacher(Recipe):
    def __init__(self, state: TrainState, *, weight: float = 2.0) -> None:
        super().__init__(state)
        self._weight = weight

    def penalty(self, step: StepContext) -> Tensor | float:
        """Penalise disagreement, ramping up between a quarter and a half of the steps."""
        if (ramp := min(1, 4 * step.done - 1)) <= 0:
            return 0
        state = self.state
        for mean, newest in zip(*map(norm_buffers, (state.average, state.student)), strict=True):
            mean.copy_(newest.detach())
        # Outputs for each position would not line up under another augmentation.
        is_per_example = state.task.name in ("classification", "multilabel")
        call = state.augmented(step.batch.call) if is_per_example else step.call
        averaged = call.outputs(state.average)
        if (logits := class_logits(state.task, step.outputs, averaged, step.batch)) is None:
            return self._weight * ramp * main_error(step.outputs, averaged, call)
        differences = logits.student.softmax(1) - logits.teacher.softmax(1)
        return self._weight * ramp * differences.square().sum(1).mean()
