"""Cross-entropy on a mix of the labels and the teacher's chances (Jiang et al., 2022)."""

from torch import Tensor

from secateurs._train.lesson import Lesson, Recipe
from secateurs._train.objective import Scores
from secateurs._train.recipes.classes import teacher_scores


class LowChurn(Recipe):
    def __init__(self, lesson: Lesson, *, label_share: float = 0.5) -> None:
        super().__init__(lesson)
        teacher_scores(lesson, lesson.course.feed.held_out[0])
        self._share = min(label_share, 1)

    def targets(self, scores: Scores) -> Tensor:
        return scores.mixed(self._share)
