"""Label smoothing that favours similar classes (Liu and JaJa, 2021)."""

import torch
from torch import Tensor

from secateurs._papers.recipes.classes import class_means, held_out_logits
from secateurs._train.objective import TrainingLogits
from secateurs._train.state import Recipe, TrainState


def smoothed_labels(distances: Tensor, share: float, sharpness: float) -> Tensor:
    """Return each class's target probabilities, with `share` spread mostly over near classes."""
    own = torch.eye(count := len(distances), dtype=torch.bool, device=distances.device)
    others = distances[~own].view(count, -1)
    spread, mean = torch.std_mean(others, 1, correction=0, keepdim=True)
    probs = (-sharpness * (others - mean) / spread.clamp_min(1e-12)).softmax(1)
    return torch.full_like(distances, 1 - share).masked_scatter(~own, share * probs)


class ClassSmoothing(Recipe):
    def __init__(self, state: TrainState, *, share: float = 0.1, sharpness: float = 2.0) -> None:
        super().__init__(state)
        logits, labels = held_out_logits(state)
        by_class = class_means(torch.cdist(logits, logits), labels, count := logits.shape[1])
        distances = class_means(by_class.T, labels, count)
        self._table = smoothed_labels(distances, min(share, 1), sharpness)

    def targets(self, logits: TrainingLogits) -> Tensor:
        return logits.mixed_targets(0.5) @ self._table
