"""The Jacobian of the logits with respect to the inputs: its norm, and how much it varies."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.checks.context import CheckContext, float_input, gradient, with_float_input
from secateurs._audit.subjects import Subject
from secateurs._data.batches import Batch
from secateurs._report.figures import CheckFigures

_EXAMPLES, _MOST_DIRECTIONS = 128, 10


def jacobian(context: CheckContext) -> CheckFigures:
    every = math.ceil(sum(batch.size for batch in context.classified) / _EXAMPLES)
    batches = [batch.rows(range(0, batch.size, every)) for batch in context.classified][:_EXAMPLES]

    def figures(subject: Subject) -> dict[str, Any]:
        parts = [_jacobians(context, subject, batch) for batch in batches]
        rows = [row for jacobians, _ in parts for row in jacobians]
        pairs = zip(rows[: len(rows) // 2], reversed(rows), strict=False)
        cosines = [cosine(first, second) for first, second in pairs if first.shape == second.shape]
        return {
            "norm": torch.stack([row.norm() for row in rows]).mean().item(),
            "cosine": torch.stack(cosines).median().item() if cosines else None,
            "distance": torch.cat([distances for _, distances in parts]).nanmedian().item(),
        }

    examples = sum(batch.size for batch in batches)
    return replace(context.for_each(figures, modules_only=True), examples=examples)


def cosine(first: Tensor, second: Tensor) -> Tensor:
    return F.cosine_similarity(first.flatten(), second.flatten(), 0)


@torch.enable_grad()
def _jacobians(context: CheckContext, subject: Subject, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each example's Jacobian, and its linearised distance to the second-best class."""
    inputs = float_input(batch.call).clone().requires_grad_()
    logits = context.logits(subject, with_float_input(batch.call, inputs))
    classes = logits.shape[1]
    directions = torch.eye(min(classes, _MOST_DIRECTIONS))
    if classes > _MOST_DIRECTIONS:
        # Random directions, the same for every example and model, keep the norm in expectation.
        generator = torch.Generator().manual_seed(context.seed)
        directions = F.normalize(torch.randn(_MOST_DIRECTIONS, classes, generator=generator), dim=1)
        directions *= (classes / _MOST_DIRECTIONS) ** 0.5
    rows = [gradient((logits @ direction).sum(), inputs) for direction in directions]
    best = logits.topk(2).values
    margins = best[:, 0] - best[:, 1]
    gradient_norms = gradient(margins.sum(), inputs).reshape(len(inputs), -1).norm(dim=1)
    return torch.stack(rows, 1).float().cpu(), margins.detach() / gradient_norms.cpu()
