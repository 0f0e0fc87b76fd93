"""Cross-entropy on a mix of the labels and the teacher's chances (Jiang et al., 2022)."""

from torch import Tensor

from secateurs._papers.recipes.classes import teacher_scores
from secateurs._train.objective import Scores
from secateurs._train.state import Recipe, TrainState


class LowChurn(Recipe):
    def __init__(self, state: TrainState, *, label_share: float = 0.5) -> None:
        super().__init__(state)
        teacher_scores(state, state.config.feed.held_out[0])
        self._share = min(label_share, 1)

    def targets(self, scores: Scores) -> Tensor:
        return scores.mixed(self._share)
