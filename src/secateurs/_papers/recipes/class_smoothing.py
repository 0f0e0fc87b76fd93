"""Label smoothing that favours similar classes (Liu and JaJa, 2021)."""

import torch
from torch import Tensor

from secateurs._papers.recipes.classes import class_means, held_out_scores
from secateurs._train.objective import Scores
from secateurs._train.state import Recipe, TrainState


def smoothed_labels(distances: Tensor, share: float, sharpness: float) -> Tensor:
    """A row of chances for each class."""
    own = torch.eye(count := len(distances), dtype=torch.bool, device=distances.device)
    others = distances[~own].view(count, -1)
    spread, mean = torch.std_mean(others, 1, correction=0, keepdim=True)
    chances = (-sharpness * (others - mean) / spread.clamp_min(1e-12)).softmax(1)
    return torch.full_like(distances, 1 - share).masked_scatter(~own, share * chances)


class ClassSmoothing(Recipe):
    def __init__(self, state: TrainState, *, share: float = 0.1, sharpness: float = 2.0) -> None:
        super().__init__(state)
        logits, labels = held_out_scores(state)
        by_class = class_means(torch.cdist(logits, logits), labels, count := logits.shape[1])
        distances = class_means(by_class.T, labels, count)
        self._table = smoothed_labels(distances, min(share, 1), sharpness)

    def targets(self, scores: Scores) -> Tensor:
        return scores.mixed(0.5) @ self._table
