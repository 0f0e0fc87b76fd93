"""Outputs of any task with classes, in one form.

An example makes one or more predictions (one for each token, pixel or label), and each
prediction is a row of logits with the class that is right.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._errors import SecateursError, option
from secateurs._evaluate.tasks import VOID, PairedOutputs, Task, class_axis, token_ids

_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Scores:
    # (examples, predictions, classes). A model that returns its answers lacks the last axis.
    logits: tuple[Tensor, Tensor]
    truth: Tensor  # (examples, predictions), negative where nothing counts; 0 without labels
    channels: int  # of a task whose outputs are independent; else 0


def as_logits(task: Task, output: Tensor, side: int, labels: Tensor | None = None) -> Tensor:
    if not output.is_floating_point():
        return output.reshape(len(output), -1).long()
    output = output.float()
    is_single = output.shape[1:].numel() == 1
    if task.independent or is_single:
        output = output.reshape(len(output), -1)
        yes = (
            output.double().logit(_LEAST_PROBABILITY).float()
            if task.probabilities[side]
            else output
        )
        return torch.stack([torch.zeros_like(yes), yes], -1)
    if task.probabilities[side]:
        output = output.clamp(min=_LEAST_PROBABILITY).log()
    if task.name == "classification":
        return output.reshape(len(output), 1, -1)
    output = output.movedim(class_axis(task.name, output, labels), -1)
    return output.reshape(len(output), -1, output.shape[-1])


def read_scores(task: Task, answered: PairedOutputs) -> Scores:
    labels, outputs = answered.batch.labels, (answered.original, answered.candidate)
    if task.name == "segmentation" and labels is not None:
        outputs = _at_size_of(labels, outputs[0]), _at_size_of(labels, outputs[1])
    logits = as_logits(task, outputs[0], 0, labels), as_logits(task, outputs[1], 1, labels)
    shape = logits[0].shape
    if task.name == "language_modelling" and labels is None:
        labels = token_ids(answered.batch.call, outputs[0])
        if labels is None:
            raise SecateursError(
                "A language model takes token ids (examples, length) and returns logits (examples, "
                f"length, vocabulary), but this one returned {list(outputs[0].shape)}."
            )
    if labels is None:
        truth = torch.zeros(shape[:2], dtype=torch.long)
    else:
        truth = _truth(task, labels.cpu(), outputs[0].shape, shape)
    keywords = answered.batch.call.kwargs
    mask = keywords.get("decoder_" * ("decoder_input_ids" in keywords) + "attention_mask")
    padding = torch.zeros_like(truth, dtype=torch.bool)
    if outputs[0].ndim == 3 and isinstance(mask, Tensor) and mask.shape == truth.shape:
        padding = mask.cpu() == 0
    truth = truth.masked_fill(padding, -1)
    if task.shifted:
        truth = F.pad(truth[:, 1:], (0, 1), value=-1).masked_fill(padding, -1)
    channels = outputs[0].shape[1:2].numel() if task.independent else 0
    return Scores(logits, truth, channels)


def _at_size_of(labels: Tensor, output: Tensor) -> Tensor:
    if output.ndim != 4 or labels.ndim < 3 or labels.shape[-2:] == output.shape[-2:]:
        return output
    return F.interpolate(output.float(), labels.shape[-2:], mode="bilinear")


def _truth(task: Task, labels: Tensor, given: torch.Size, shape: torch.Size) -> Tensor:
    if labels.shape == given and labels.numel() != shape[:2].numel():
        rows = labels.reshape(len(labels), shape[1], -1).float()
        if not ((rows.sum(-1) - 1).abs() < 1e-3).all():
            raise SecateursError(
                "Some examples have several labels or none. If that is meant, pass "
                f"{option('task', 'multilabel')}."
            )
        labels = rows.argmax(-1)
    if labels.numel() != shape[:2].numel() or labels.shape[:1] not in (shape[:1], ()):
        raise SecateursError(
            f"The labels {list(labels.shape)} do not fit the outputs {list(given)} for "
            f"{option('task', task.name)}. Name the task with {option('task')}, choose the "
            f"output with forward=, or pass a function as {option('metric')}."
        )
    if labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise SecateursError(
            f"The labels are not whole numbers, as {option('task', task.name)} needs. "
            f"Pass {option('task', 'regression')} if they are quantities."
        )
    truth = labels.reshape(shape[:2]).long()
    if len(shape) == 2:
        return truth.masked_fill(truth == VOID, -1) if task.name == "segmentation" else truth
    if task.name == "segmentation" and shape[2] <= VOID:
        truth = truth.masked_fill(truth == VOID, -1)
    if truth.max() >= shape[2]:
        raise SecateursError(
            f"There is a label {int(truth.max())}, but the model has {shape[2]} classes, counted "
            f"from 0. Renumber the labels, or name the task with {option('task')}."
        )
    return truth
