"""What the recipes for classifiers know of the teacher."""

import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._errors import SecateursError
from secateurs._train.objective import Scores, class_scores
from secateurs._train.state import TrainState

_MOST_CLASSES = 5000
_MOST_ROWS = 4096


def teacher_scores(state: TrainState, batch: Batch) -> Scores:
    outputs = batch.call.outputs(state.teacher)
    if (scores := class_scores(state.task, outputs, outputs, batch)) is None:
        raise SecateursError(f"it needs classes, and the task is {state.task.name}")
    return scores


def held_out_scores(state: TrainState) -> tuple[Tensor, Tensor]:
    """The teacher's centred logits, and the labels: its own answers where there are none."""
    held_out, logits, labels = state.config.feed.held_out, [], []
    for batch in held_out:
        scores = teacher_scores(state, batch)
        if (count := scores.teacher.shape[1]) > _MOST_CLASSES:
            raise SecateursError(f"it takes up to {_MOST_CLASSES:,} classes, not {count:,}")
        rows = torch.randperm(len(scores.labels))[: max(1, _MOST_ROWS // len(held_out))]
        logits.append(scores.teacher[rows])
        labels.append(scores.best_labels[rows])
    return (joined := torch.cat(logits)) - joined.mean(1, keepdim=True), torch.cat(labels)


def class_means(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Of (rows, columns). A class without examples gets the mean of all."""
    means = values.mean(0).repeat(count, 1)
    index = labels[:, None].expand_as(values)
    return means.scatter_reduce_(0, index, values, "mean", include_self=False)
