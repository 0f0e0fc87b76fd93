"""The models and data that the checks run on, and helpers for perturbing inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from secateurs._audit.audit_data import AuditData
from secateurs._audit.outputs.logits import as_logits, read_logits
from secateurs._audit.outputs.pairing import main_of
from secateurs._audit.outputs.tasks import PairedOutputs, Task
from secateurs._audit.own_inputs import RereadCall
from secateurs._audit.subjects import Subject
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Outputs
from secateurs._report.figures import CheckFigures


class Inapplicable(Exception):
    """A check does not suit these models. The message completes "It was left out: ..."."""


@dataclass(frozen=True)
class CheckContext:
    """What every check receives."""

    subjects: Sequence[Subject]
    task: Task | None
    data: AuditData
    ood_data: AuditData | None
    seed: int

    @cached_property
    def sample(self) -> list[Batch]:
        return self.data.sample()

    @cached_property
    def ood_sample(self) -> list[Batch]:
        return self.ood_data.sample() if self.ood_data else []

    @cached_property
    def classified(self) -> list[Batch]:
        """The sample with each example's class: its label, or else the original's prediction."""
        task, batches = self.classifier(), []
        for batch in self.sample:
            output, name = main_of(self.subjects[0](batch.call))
            scores = read_logits(task, PairedOutputs(batch, output.cpu(), output.cpu(), name))
            truth = scores.truth[:, 0] if task.labelled else scores.logits[0][:, 0].argmax(1)
            if len(truth) != batch.size or not batch.has_one_row_each:
                raise Inapplicable("the first axis of the inputs does not count examples")
            if (truth >= 0).any():
                batches.append(replace(batch, labels=truth).rows(truth >= 0))
        return batches

    def classifier(self) -> Task:
        if self.task is None or self.task.name != "classification":
            raise Inapplicable("it is for models that put each example in one class")
        return self.task

    def logits(self, subject: Subject, call: Call) -> Tensor:
        """Return logits of shape (examples, classes), with gradients if an input requires them."""
        if any(tensor.requires_grad for tensor in trees.tensors(call)):
            outputs: list[Tensor] = Outputs.of(subject.adapted(call).fresh().apply(subject.module))
        else:
            outputs = subject(call)
        output = main_of(outputs)[0].cpu()
        if not output.is_floating_point():
            raise Inapplicable("the models return classes without scores")
        return as_logits(self.classifier(), output, self.subjects.index(subject))[:, 0]

    @property
    def modules(self) -> list[Subject]:
        """The models that are not ONNX files, for a check that needs gradients or layers."""
        if not (modules := [subject for subject in self.subjects if not subject.is_file]):
            raise Inapplicable("it looks inside a module, and both models are ONNX files")
        return modules

    def for_each(
        self, measure: Callable[[Subject], dict[str, Any]], modules_only: bool = False
    ) -> CheckFigures:
        """Measure both models. With `modules_only`, an ONNX file's figures are left empty."""
        measured = self.modules if modules_only else self.subjects
        original, candidate = (measure(each) if each in measured else {} for each in self.subjects)
        return CheckFigures(original=original, candidate=candidate)


def float_input(call: Call) -> Tensor:
    """Return the first floating-point input, which is the one that checks perturb."""
    floating = [each for each in trees.tensors(call) if each.is_floating_point() and each.ndim]
    if not floating:
        raise Inapplicable("the inputs are whole numbers, which cannot be perturbed")
    if isinstance(call, RereadCall):
        raise Inapplicable("the models prepare their inputs in different ways")
    return floating[0]


def with_float_input(call: Call, values: Tensor) -> Call:
    old = float_input(call)
    return trees.mapped(lambda tensor: values.to(old) if tensor is old else tensor, call)


def input_std(batches: Sequence[Batch]) -> float:
    """Return the standard deviation of the inputs, which sets the scale of perturbations."""
    values = [float_input(batch.call).flatten().float() for batch in batches]
    return torch.cat([each[:: 1 + len(each) // 100_000] for each in values]).std().item()


def gradient(of: Tensor, at: Tensor) -> Tensor:
    if of.requires_grad:
        (found,) = torch.autograd.grad(of, at, retain_graph=True, allow_unused=True)
        if found is not None:
            return found
    raise Inapplicable("no gradient reaches the inputs")
