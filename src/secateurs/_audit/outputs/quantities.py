"""A batch of regression outputs or embeddings, reduced to a few numbers for each example."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.metrics.named import Columns
from secateurs._audit.outputs.tasks import PairedOutputs, Task
from secateurs._data.calls import Call
from secateurs._errors import SecateursError, option
from secateurs._fit.output_loss import without_padding

MOST_VECTORS = 10_000
_MOST_TARGETS = 64  # that each have a mean of their own in R²
_NEIGHBOURS = 10


def reduce_quantities(task: Task, paired: PairedOutputs) -> tuple[Columns, Columns]:
    """Each model's errors against the labels, or against the original if there are none."""
    output, labels = paired.original, paired.batch.labels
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

    return side(paired.original), side(paired.candidate)


def unit_vectors(output: Tensor, call: Call) -> Tensor:
    """Each example's normalised embedding. Token embeddings are averaged, without the padding."""
    if output.ndim == 3:
        output = without_padding(output, call).sum(1)
    return F.normalize(output.reshape(len(output), -1), dim=1)


def reduce_vectors(original: Tensor, candidate: Tensor) -> tuple[Columns, Columns]:
    """The cosine similarity of each model's embeddings with the original's."""
    ones = np.ones(len(original))
    cosine = (original * candidate).sum(1).where((original != candidate).any(1), 1)
    return {"count": ones, "cosine": ones}, {"count": ones, "cosine": cosine.numpy()}


def neighbours_kept(original: Tensor, candidate: Tensor, examples: int) -> tuple[Columns, Columns]:
    """The columns of recall@10: each new embedding is a query among the other original ones."""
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
