"""The outputs and labels of any task with classes, brought into one form.

An example makes one or more predictions (one for each token, pixel or label), and each
prediction is a row of logits with its true class.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.outputs.labels import VOID, are_distributions, is_missing
from secateurs._audit.outputs.tasks import PairedOutputs, Task, token_ids
from secateurs._errors import SecateursError, option

_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class ClassLogits:
    """Both models' logits for a batch, and the true classes."""

    # (examples, predictions, classes). A model that returns class ids lacks the last axis.
    logits: tuple[Tensor, Tensor]
    truth: Tensor  # (examples, predictions), negative where nothing counts; 0 without labels
    channels: int  # of a task whose outputs are independent; else 0
    ignored: int = 0  # labels that are marked as missing, apart from those of padding


def as_logits(task: Task, output: Tensor, side: int) -> Tensor:
    """An output as (examples, predictions, classes). `side` is 0 for the original, else 1."""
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
    output = output.movedim(task.axis, -1)
    return output.reshape(len(output), -1, output.shape[-1])


def read_logits(task: Task, paired: PairedOutputs) -> ClassLogits:
    """Read a batch's main outputs as logits, and its labels as classes."""
    labels, outputs = paired.batch.labels, (paired.original, paired.candidate)
    if task.name == "segmentation" and task.axis == 1 and labels is not None:
        outputs = _at_size_of(labels, outputs[0]), _at_size_of(labels, outputs[1])
    logits = as_logits(task, outputs[0], 0), as_logits(task, outputs[1], 1)
    shape = logits[0].shape
    if task.name == "language_modelling" and labels is None:
        labels = token_ids(paired.batch.call, outputs[0])
        if labels is None:
            raise SecateursError(
                "A language model takes token ids (examples, length) and returns logits (examples, "
                f"length, vocabulary), but this one returned {list(outputs[0].shape)}."
            )
    if labels is None:
        truth = torch.zeros(shape[:2], dtype=torch.long)
    else:
        truth = _true_classes(task, _decoded(task, labels.cpu()), outputs[0].shape, shape)
    keywords = paired.batch.call.kwargs
    mask = keywords.get("decoder_" * ("decoder_input_ids" in keywords) + "attention_mask")
    padding = torch.zeros_like(truth, dtype=torch.bool)
    if outputs[0].ndim == 3 and isinstance(mask, Tensor) and mask.shape == truth.shape:
        padding = mask.cpu() == 0
    ignored = int(((truth < 0) & ~padding).sum())
    truth = truth.masked_fill(padding, -1)
    if task.shifted:
        truth = F.pad(truth[:, 1:], (0, 1), value=-1).masked_fill(padding, -1)
    channels = outputs[0].shape[1:2].numel() if task.independent else 0
    return ClassLogits(logits, truth, channels, ignored)


def _at_size_of(labels: Tensor, output: Tensor) -> Tensor:
    """A segmentation output, resized to the labels' resolution."""
    if output.ndim != 4 or labels.ndim < 3 or labels.shape[-2:] == output.shape[-2:]:
        return output
    return F.interpolate(output.float(), labels.shape[-2:], mode="bilinear")


def _decoded(task: Task, labels: Tensor) -> Tensor:
    """The labels counted from 0. A third value shows that the coding was misread."""
    decoded = task.decoded(labels)
    if task.coding and len(others := labels[(decoded < 0) & ~is_missing(labels)]):
        raise SecateursError(
            f"The first labels are {task.coding.no:g} and {task.coding.yes:g}, which were read as "
            f"0 and 1, but a later one is {others[0].item():g}. Count the classes from 0 and mark "
            f"missing labels with -100, or pass {option('task', 'regression')} for quantities."
        )
    return decoded


def _true_classes(task: Task, labels: Tensor, given: torch.Size, shape: torch.Size) -> Tensor:
    """The class of each prediction. `given` is the output's shape, and `shape` the logits'."""
    if labels.shape == given and labels.numel() != shape[:2].numel():
        rows = labels.reshape(len(labels), shape[1], -1).float()
        if not are_distributions(rows, -1):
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
    labels = labels.nan_to_num(-1)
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
