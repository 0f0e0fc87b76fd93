"""The teacher's logits and per-class means, which the recipes for classifiers share."""

import torch
from torch import Tensor

from secateurs._data.batches import Batch
from secateurs._errors import SecateursError
from secateurs._train.objective import TrainingLogits, class_logits
from secateurs._train.state import TrainState

_MOST_CLASSES = 5000
_MOST_ROWS = 4096


def teacher_logits(state: TrainState, batch: Batch) -> TrainingLogits:
    """Return the teacher's logits on a batch, or raise an error if the task has no classes."""
    outputs = batch.call.outputs(state.teacher)
    if (logits := class_logits(state.task, outputs, outputs, batch)) is None:
        raise SecateursError(f"it needs classes, and the task is {state.task.name}")
    return logits


def held_out_logits(state: TrainState) -> tuple[Tensor, Tensor]:
    """Return the teacher's centred logits on held-out data, and the labels or its predictions."""
    held_out, parts, labels = state.config.data.held_out, [], []
    for batch in held_out:
        logits = teacher_logits(state, batch)
        if (count := logits.teacher.shape[1]) > _MOST_CLASSES:
            raise SecateursError(f"it takes up to {_MOST_CLASSES:,} classes, not {count:,}")
        rows = torch.randperm(len(logits.labels))[: max(1, _MOST_ROWS // len(held_out))]
        parts.append(logits.teacher[rows])
        labels.append(logits.labels_or_teacher[rows])
    return (joined := torch.cat(parts)) - joined.mean(1, keepdim=True), torch.cat(labels)


def class_means(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Average the rows of each class. A class without examples gets the mean of all rows."""
    means = values.mean(0).repeat(count, 1)
    index = labels[:, None].expand_as(values)
    return means.scatter_reduce_(0, index, values, "mean", include_self=False)
