"""One small perturbation that misleads a model on many inputs.

Co, Martinez Rego and Lupu, Jacobian Regularization for Mitigating Universal Adversarial
Perturbations (2021).
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.checks.context import (
    CheckContext,
    Inapplicable,
    float_input,
    gradient,
    input_std,
    with_float_input,
)
from secateurs._audit.subjects import Subject
from secateurs._data.batches import Batch
from secateurs._data.calls import Call
from secateurs._report.figures import CheckFigures

_STEP, _MOST_LOSS, _STARTS = 0.8, 12, 3


def universal(
    context: CheckContext, *, size: float | None = None, steps: float = 20.0
) -> CheckFigures:
    """Fit a perturbation on half the sample, and measure the error rates under it on the rest.

    No entry moves by more than `size`, by default a tenth of the inputs' standard deviation.
    """
    batches = context.classified
    if len({float_input(batch.call).shape[1:] for batch in batches}) != 1:
        raise Inapplicable("the inputs differ in shape")
    fitting, scoring = (
        [b.rows(range(start, b.size, 2)) for b in batches if b.size > start] for start in (0, 1)
    )
    if not scoring:
        fitting, scoring = batches[::2], batches[1::2]
    if not scoring:
        raise Inapplicable("it needs more than one example")
    limit = size or 0.1 * input_std(batches)
    zero = torch.zeros_like(float_input(batches[0].call)[0])
    starts = [zero, *(limit * torch.randn_like(zero).sign() for _ in range(_STARTS - 1))]

    # Both models face every perturbation, so an ONNX file is tested with the module's.
    found = [
        fit(partial(context.logits, subject), fitting, start, limit, math.ceil(steps))
        for subject in context.modules
        for start in starts
    ]

    def figures(subject: Subject) -> dict[str, Any]:
        error = partial(error_rate, partial(context.logits, subject), scoring)
        return {
            "clean_error": error(zero),
            "random_error": error(starts[1]),
            "attacked_error": max(map(error, found)),
        }

    return replace(context.for_each(figures), size=limit, examples=sum(b.size for b in scoring))


def fit(
    logits: Callable[[Call], Tensor], batches: list[Batch], start: Tensor, limit: float, steps: int
) -> Tensor:
    """Maximise the loss by signed gradient steps, keeping each entry within `limit`."""
    shift = start
    for batch in itertools.islice(itertools.cycle(batches), steps):
        assert batch.labels is not None
        with torch.enable_grad():
            shift = shift.detach().requires_grad_()
            losses = F.cross_entropy(logits(_shifted(batch, shift)), batch.labels, reduction="none")
            direction = gradient(losses.clamp(max=_MOST_LOSS).mean(), shift)
        shift = (shift.detach() + _STEP * limit * direction.sign()).clamp(-limit, limit)
    return shift


def error_rate(logits: Callable[[Call], Tensor], batches: list[Batch], shift: Tensor) -> float:
    wrong = [logits(_shifted(batch, shift)).argmax(1) != batch.labels for batch in batches]
    return np.concatenate(wrong).mean().item()


def _shifted(batch: Batch, shift: Tensor) -> Call:
    return with_float_input(batch.call, float_input(batch.call) + shift)
