"""Trusting the teacher less on the classes where it is unsure (AdaAlpha; Lukasik et al., 2022)."""

from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._papers.recipes.classes import class_means, held_out_logits
from secateurs._train.objective import TrainingLogits
from secateurs._train.state import Recipe, TrainState


def trust(probs: Tensor, labels: Tensor) -> Tensor:
    """Return each class's mean margin of the right probability over the average wrong one."""
    count = probs.shape[1]
    right = class_means(probs.gather(1, labels[:, None]), labels, count)[:, 0]
    return ((count * right - 1) / (count - 1)).clamp_min(0)


class ClassWeights(Recipe):
    def __init__(self, state: TrainState) -> None:
        super().__init__(state)
        logits, labels = held_out_logits(state)
        if not state.task.labelled:
            raise SecateursError("it needs labels")
        self._trust = trust(logits.softmax(1), labels)

    def targets(self, logits: TrainingLogits) -> Tensor:
        return logits.mixed_targets(1 - self._trust[logits.labels_or_teacher])
