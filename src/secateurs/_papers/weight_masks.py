"""Masks on single weights, which leave every shape as it is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from secateurs._errors import SecateursError, require_number, summarise

Weights = dict[str, Tensor]


def by_magnitude(weights: Weights, remove: float, *, floor: float = 0.0002) -> Weights:
    """Keep the largest weights of the whole model (Gupta et al., 2022).

    Every layer keeps at least the share `floor` of the model's weights.
    """
    sizes = [each.numel() for each in weights.values()]
    count, least = sum(sizes) - round(remove * sum(sizes)), math.ceil(round(floor * sum(sizes), 9))
    if sum(min(least, size) for size in sizes) > count:
        raise SecateursError(
            f"remove={remove} leaves {count:,} weights, too few for {least:,} in every layer. "
            "Remove less, or lower the option 'floor'."
        )
    scores = torch.cat([each.abs().flatten().float().cpu() for each in weights.values()])
    for layer in scores.split(sizes):
        layer[layer.topk(min(least, len(layer))).indices] = math.inf
    kept = torch.zeros(len(scores), dtype=torch.bool)
    kept[scores.argsort(descending=True, stable=True)[:count]] = True
    parts = zip(weights.items(), kept.split(sizes), strict=True)
    return {name: mask.view(weight.shape) for (name, weight), mask in parts}


def by_distance(weights: Weights, _: float, *, coordinates: Any, radius: float) -> Weights:
    """Keep the weights between points that lie within `radius` (CupNet; Heese et al., 2021)."""
    require_number("radius", radius, lambda number: number >= 0, "a number, at least 0")
    try:
        points = torch.as_tensor(coordinates, dtype=torch.float64).reshape(len(coordinates), -1)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SecateursError(
            f"coordinates must hold a row of numbers for each point ({summarise(error)})."
        ) from error
    near = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist") <= radius
    masks = {
        name: near.repeat(*(length // len(near) for length in weight.shape))
        for name, weight in weights.items()
        if weight.ndim == 2 and not any(length % len(near) for length in weight.shape)
    }
    if not masks:
        raise SecateursError(
            f"No linear layer has a multiple of the {len(near):,} points as inputs and as outputs."
        )
    return masks


MASKS: dict[str, Callable[..., Weights]] = {"weights": by_magnitude, "cupnet": by_distance}
