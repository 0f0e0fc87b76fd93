"""Cross-entropy on a mix of the labels and the teacher's probabilities (Jiang et al., 2022)."""

from torch import Tensor

from secateurs._papers.recipes.classes import teacher_logits
from secateurs._train.objective import TrainingLogits
from secateurs._train.state import Recipe, TrainState


class LowChurn(Recipe):
    def __init__(self, state: TrainState, *, label_share: float = 0.5) -> None:
        super().__init__(state)
        teacher_logits(state, state.config.data.held_out[0])
        self._share = min(label_share, 1)

    def targets(self, logits: TrainingLogits) -> Tensor:
        return logits.mixed_targets(self._share)
