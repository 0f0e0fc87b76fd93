"""The terms of the distillation loss: a student's errors against its teacher and the labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.outputs.pairing import main_of
from secateurs._audit.outputs.tasks import Task
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._fit.output_loss import mean_squares, without_padding

LABEL_SHARE = 0.1
_TEMPERATURE = 4


@dataclass(frozen=True)
class TrainingLogits:
    """Both models' logits, with a row for each example or position. A label of -1 is unknown."""

    student: Tensor
    teacher: Tensor
    labels: Tensor

    def mixed_targets(self, share: Tensor | float) -> Tensor:
        """Return the teacher's probabilities, with `share` moved to the label if there is one."""
        share = (share * (self.labels >= 0))[:, None]
        return ((1 - share) * self.teacher.softmax(1)).scatter_add(
            1, self.labels_or_teacher[:, None], share.to(self.teacher)
        )

    @property
    def labels_or_teacher(self) -> Tensor:
        """The labels, with the teacher's prediction where a label is unknown."""
        return self.labels.where(self.labels >= 0, self.teacher.argmax(1))


def main_error(own: list[Tensor], theirs: list[Tensor], call: Call) -> Tensor:
    """Return the relative error of the main output."""
    return relative_error(main_of(own)[0], main_of(theirs)[0], call)


def relative_error(student: Tensor, teacher: Tensor, call: Call, is_output: bool = True) -> Tensor:
    """Return the squared error over the teacher's mean square, so that all scales count alike."""
    finite = teacher.isfinite()
    student, teacher = (
        without_padding(each.float().where(finite, 0), call) for each in (student, teacher)
    )
    scale = (mean_squares(teacher) if is_output else teacher.square().mean()).clamp_min(1e-12)
    if scale.ndim:
        return ((student - teacher).square() / scale).mean()
    return F.mse_loss(student, teacher) / scale


def class_logits(
    task: Task, outputs: list[Tensor], wanted: list[Tensor], batch: Batch
) -> TrainingLogits | None:
    """Return the logits, or None for a task without classes. A binary output has two classes."""
    (student, _), (teacher, _) = main_of(outputs), main_of(wanted)
    if not task.has_classes or not teacher.is_floating_point():
        return None
    labels = None if batch.labels is None else task.decoded(batch.labels).to(teacher.device)
    own, theirs = (
        _logits(task, each.float(), is_probability)
        for each, is_probability in zip((student, teacher), task.probabilities[::-1], strict=True)
    )
    shape = theirs.shape[:-1]
    if labels is not None and labels.shape == teacher.shape != shape:
        labels = labels.argmax(task.axis)
    if labels is None or labels.numel() != shape.numel():
        labels = torch.full(shape, -1, device=teacher.device)
    labels = labels.reshape(shape).long()
    if task.shifted:
        labels = F.pad(labels[:, 1:], (0, 1), value=-1)
    labels = labels.where((labels >= 0) & (labels < theirs.shape[-1]), -1)
    used = without_padding(theirs.new_ones(*shape, 1), batch.call).flatten() > 0
    rows = own.flatten(0, -2), theirs.flatten(0, -2), labels.flatten()
    return TrainingLogits(*(rows if used.all() else (each[used] for each in rows)))


def _logits(task: Task, output: Tensor, is_probability: bool) -> Tensor:
    if task.independent or output.shape[1:].numel() == 1:
        return F.pad((output.logit(1e-6) if is_probability else output)[..., None], (1, 0))
    output = output.clamp_min(1e-12).log() if is_probability else output.clamp_min(-1e4)
    return output.movedim(task.axis, -1)


def class_loss(task: Task, logits: TrainingLogits) -> Tensor:
    """Return the KL divergence from the teacher, plus the cross-entropy on any labels."""
    temperature = 1 if task.name == "language_modelling" else _TEMPERATURE
    own, theirs = ((each / temperature).log_softmax(1) for each in (logits.student, logits.teacher))
    loss = temperature**2 * F.kl_div(own, theirs, reduction="batchmean", log_target=True)
    if (logits.labels >= 0).any():
        loss = loss + LABEL_SHARE * F.cross_entropy(logits.student, logits.labels, ignore_index=-1)
    return loss
