"""A classifier of groups of classes on a middle layer, for training only (MMF; Li et al., 2021)."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from secateurs._errors import SecateursError
from secateurs._papers.recipes.classes import class_means, held_out_logits
from secateurs._train.features import block_outputs, layer_outputs
from secateurs._train.state import Recipe, StepContext, TrainState


def squared_distances(features: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the mean squared distance between the examples of every two classes."""
    means = class_means(features, labels, count)
    spreads = class_means((features - means[labels]).square().sum(1, True), labels, count)
    return torch.cdist(means, means).square() + spreads + spreads.T


class SuperclassHeads(Recipe):
    def __init__(self, state: TrainState, *, weight: float = 0.1) -> None:
        super().__init__(state)
        logits, labels = held_out_logits(state)
        if state.task.name != "classification" or (count := logits.shape[1]) < 3:
            raise SecateursError("it needs one of three or more classes for each example")
        from sklearn.cluster import spectral_clustering  # Importing it would delay every command.

        distances = squared_distances(logits, labels, count).sqrt()
        affinity = (-distances / distances.median().clamp_min(1e-12)).exp().fill_diagonal_(0)
        with warnings.catch_warnings(action="ignore"):
            groups = spectral_clustering(
                affinity.cpu().numpy(), n_clusters=round(count**0.5), random_state=0
            )
        self._groups, self._weight = torch.tensor(groups, device=logits.device).long(), weight
        path, feature = _middle(state)
        self.captured = [path]
        # The head starts at zero, so that it sends the student no gradient until it has learnt.
        self.head = nn.Linear(_pooled(feature).shape[1], groups.max() + 1, device=logits.device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def penalty(self, step: StepContext) -> Tensor:
        assert step.logits is not None
        logits = self.head(_pooled(step.features[self.captured[0]]))
        return self._weight * F.cross_entropy(logits, self._groups[step.logits.labels_or_teacher])


def _middle(state: TrainState) -> tuple[str, Tensor]:
    """Return the path and the output of the student's middle block, or of its middle layer."""
    student, call = state.student, state.config.data.held_out[0].call
    found = block_outputs(student, call) or layer_outputs(student, call)
    if not (usable := [pair for pair in found.items() if len(pair[1]) == call.size]):
        raise SecateursError("it found no layer with a row for each example")
    return usable[(len(usable) - 1) // 2]


def _pooled(feature: Tensor) -> Tensor:
    """Average over the tokens of a sequence, or the pixels of an image."""
    x = (feature.mT if feature.ndim == 3 else feature).float()
    return x.reshape(*x.shape[:2], -1).mean(2)
