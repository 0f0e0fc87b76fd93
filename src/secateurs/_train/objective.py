"""How far a student's outputs are from its teacher's, and from the labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._calibrate.divergence import mean_squares, without_padding
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._evaluate.pairing import main_of
from secateurs._evaluate.tasks import Task, class_axis

LABEL_SHARE = 0.1
_TEMPERATURE = 4


@dataclass(frozen=True)
class Scores:
    """Logits, with a row for each example or position. A label of -1 is unknown."""

    student: Tensor
    teacher: Tensor
    labels: Tensor

    def mixed(self, share: Tensor | float) -> Tensor:
        """The teacher's chances, with this share going to the label where there is one."""
        share = (share * (self.labels >= 0))[:, None]
        return ((1 - share) * self.teacher.softmax(1)).scatter_add(
            1, self.best_labels[:, None], share.to(self.teacher)
        )

    @property
    def best_labels(self) -> Tensor:
        return self.labels.where(self.labels >= 0, self.teacher.argmax(1))


def main_error(own: list[Tensor], theirs: list[Tensor], call: Call) -> Tensor:
    return relative_error(main_of(own)[0], main_of(theirs)[0], call)


def relative_error(student: Tensor, teacher: Tensor, call: Call, is_output: bool = True) -> Tensor:
    """Squared, so that outputs of any scale count alike."""
    finite = teacher.isfinite()
    student, teacher = (
        without_padding(each.float().where(finite, 0), call) for each in (student, teacher)
    )
    sizes = (mean_squares(teacher) if is_output else teacher.square().mean()).clamp_min(1e-12)
    if sizes.ndim:
        return ((student - teacher).square() / sizes).mean()
    return F.mse_loss(student, teacher) / sizes


def class_scores(
    task: Task, outputs: list[Tensor], wanted: list[Tensor], batch: Batch
) -> Scores | None:
    """None unless the outputs choose among classes. A yes or a no is a choice between two."""
    (student, _), (teacher, _) = main_of(outputs), main_of(wanted)
    if not task.has_classes or not teacher.is_floating_point():
        return None
    labels = None if batch.labels is None else batch.labels.to(teacher.device)
    own, theirs = (
        _logits(task, each.float(), is_chance, labels)
        for each, is_chance in zip((student, teacher), task.probabilities[::-1], strict=True)
    )
    shape = theirs.shape[:-1]
    if labels is not None and labels.shape == teacher.shape != shape:
        labels = labels.argmax(class_axis(task.name, teacher, None))
    if labels is None or labels.numel() != shape.numel():
        labels = torch.full(shape, -1, device=teacher.device)
    labels = labels.reshape(shape).long()
    if task.shifted:
        labels = F.pad(labels[:, 1:], (0, 1), value=-1)
    labels = labels.where((labels >= 0) & (labels < theirs.shape[-1]), -1)
    used = without_padding(theirs.new_ones(*shape, 1), batch.call).flatten() > 0
    rows = own.flatten(0, -2), theirs.flatten(0, -2), labels.flatten()
    return Scores(*(rows if used.all() else (each[used] for each in rows)))


def _logits(task: Task, output: Tensor, is_chance: bool, labels: Tensor | None) -> Tensor:
    if task.independent or output.shape[1:].numel() == 1:
        return F.pad((output.logit(1e-6) if is_chance else output)[..., None], (1, 0))
    output = output.clamp_min(1e-12).log() if is_chance else output.clamp_min(-1e4)
    return output.movedim(class_axis(task.name, output, labels), -1)


def class_loss(task: Task, scores: Scores) -> Tensor:
    heat = 1 if task.name == "language_modelling" else _TEMPERATURE
    own, theirs = ((each / heat).log_softmax(1) for each in (scores.student, scores.teacher))
    loss = heat**2 * F.kl_div(own, theirs, reduction="batchmean", log_target=True)
    if (scores.labels >= 0).any():
        loss = loss + LABEL_SHARE * F.cross_entropy(scores.student, scores.labels, ignore_index=-1)
    return loss
