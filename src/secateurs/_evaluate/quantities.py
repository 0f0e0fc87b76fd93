"""A batch of quantities or vectors, reduced to a few numbers for each example."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._errors import SecateursError, option
from secateurs._evaluate.metrics.named import Columns
from secateurs._evaluate.tasks import PairedOutputs, Task

MOST_VECTORS = 10_000
_MOST_TARGETS = 64  # that each have a mean of their own in R²
_NEIGHBOURS = 10


def reduce_quantities(task: Task, answered: PairedOutputs) -> tuple[Columns, Columns]:
    output, labels = answered.original, answered.batch.labels
    truth = labels if task.labelled and labels is not None else output
    if truth.numel() != output.numel():
        raise SecateursError(
            f"The labels {list(truth.shape)} do not fit the outputs {list(output.shape)} for "
            f"{option('task', 'regression')}. Choose the output with forward=, or pass a "
            f"function as {option('metric')}."
        )
    targets = output.shape[1] if output.ndim == 2 and output.shape[1] <= _MOST_TARGETS else 1
    truth = truth.reshape(len(output), -1, targets).double()
    known = truth.isfinite().all(2, keepdim=True)
    truth = truth.where(known, 0)
    shared = {
        "count": known.sum((1, 2)) * targets,
        "total": truth.sum(1),
        "squares": truth.square().sum((1, 2)),
    }

    def side(values: Tensor) -> Columns:
        errors = (values.reshape(truth.shape) - truth).where(known, 0).flatten(1)
        sums = {"squared_error": errors.square().sum(1), "absolute_error": errors.abs().sum(1)}
        return {name: column.double().numpy() for name, column in (shared | sums).items()}

    return side(answered.original), side(answered.candidate)


def unit_vectors(answered: PairedOutputs) -> tuple[Tensor, Tensor]:
    """One for each example. Those of its tokens are averaged, without the padding."""
    mask = answered.batch.call.kwargs.get("attention_mask")

    def pooled(output: Tensor) -> Tensor:
        output = output.double()
        if output.ndim == 3:
            is_padded = isinstance(mask, Tensor) and mask.shape == output.shape[:2]
            output = (
                output * mask.cpu()[..., None] if is_padded and mask is not None else output
            ).sum(1)
        return F.normalize(output.reshape(len(output), -1), dim=1)

    return pooled(answered.original), pooled(answered.candidate)


def reduce_vectors(original: Tensor, candidate: Tensor) -> tuple[Columns, Columns]:
    ones = np.ones(len(original))
    cosine = (original * candidate).sum(1).where((original != candidate).any(1), 1)
    return {"count": ones, "cosine": ones}, {"count": ones, "cosine": cosine.numpy()}


def neighbours_kept(original: Tensor, candidate: Tensor, examples: int) -> tuple[Columns, Columns]:
    """How many of its nearest original vectors each new one finds, its own left out."""
    wanted = min(_NEIGHBOURS, len(original) - 1)
    ranked, recalled = np.zeros(examples), np.zeros(examples)
    for rows in torch.arange(len(original)).split(512):
        old, new = (
            (each[rows] @ original.T).scatter_(1, rows[:, None], -torch.inf).topk(wanted).indices
            for each in (original, candidate)
        )
        recalled[rows.numpy()] = (old[:, :, None] == new[:, None]).sum((1, 2)).numpy()
    ranked[: len(original)] = wanted
    return {"ranked": ranked, "recalled": ranked}, {"ranked": ranked, "recalled": recalled}
