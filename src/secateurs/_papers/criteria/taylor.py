"""Taylor criteria: weights times their gradients, from a random direction of the outputs."""

from collections.abc import Sequence

import numpy as np
import torch

from secateurs._data.calls import Call, Outputs
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._fit.output_loss import random_direction
from secateurs._graph.analysis import Analysis
from secateurs._papers.criteria.weights import BY_WEIGHTS
from secateurs._papers.units import Units

BY_GRADIENTS = {f"taylor_{name}": BY_WEIGHTS[name] for name in ("l1", "l2", "gamma", "beta")}


def gradient_scores(
    analysis: Analysis, units: Units, calls: Sequence[Call]
) -> dict[str, np.ndarray]:
    model = throwaway(analysis.model)
    weights = {k: p.requires_grad_() for k, p in model.named_parameters() if p.is_floating_point()}
    scores = {name: np.zeros(units.count) for name in BY_GRADIENTS}
    for call in calls:
        with torch.enable_grad():
            outputs = [each for each in Outputs.of(call.fresh().apply(model)) if each.requires_grad]
        directions = [random_direction(each.detach(), call) for each in outputs]
        try:
            gradients = torch.autograd.grad(
                outputs, [*weights.values()], directions, materialize_grads=True
            )
        except RuntimeError as error:
            raise SecateursError(
                f"The Taylor criteria need gradients, and the model has none ({summarise(error)})."
            ) from error
        products = {
            name: weights[name] * grad for name, grad in zip(weights, gradients, strict=True)
        }
        for name, criterion in BY_GRADIENTS.items():
            scores[name] += criterion(units, products) / len(calls)
    return scores
