"""Criteria on the weights alone, which need no data."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from secateurs._papers.units import Tensors, Units

_WEISZFELD_STEPS = 100


def l1(units: Units, tensors: Tensors) -> np.ndarray:
    return units.total(units.filters, lambda axis: axis.rows(tensors).abs().sum(1))


def l2(units: Units, tensors: Tensors) -> np.ndarray:
    return units.total(units.filters, lambda axis: axis.rows(tensors).square().sum(1)) ** 0.5


def fpgm(units: Units, tensors: Tensors) -> np.ndarray:
    """Score each filter by its summed distance to the other filters of its group."""
    return np.hstack([torch.cdist(each, each).sum(1) for each in units.filter_matrices(tensors)])


def fermat(units: Units, tensors: Tensors) -> np.ndarray:
    """Score each filter by its distance from the geometric median of its group."""
    return np.hstack([*map(_from_geometric_median, units.filter_matrices(tensors))])


def gamma(units: Units, tensors: Tensors) -> np.ndarray:
    """Score each unit by the magnitude of its norm layers' scales."""
    return units.mean(units.scales, lambda axis: axis.rows(tensors).abs()[:, 0])


def beta(units: Units, tensors: Tensors) -> np.ndarray:
    """Score each unit by the magnitude of its norm layers' shifts."""
    return units.mean(units.shifts, lambda axis: axis.rows(tensors).abs()[:, 0])


def _from_geometric_median(rows: Tensor) -> Tensor:
    distances = torch.ones(len(rows))
    for _ in range(_WEISZFELD_STEPS):
        weights = 1 / distances.clamp_min(1e-12)
        distances = (rows - weights @ rows / weights.sum()).norm(dim=1)
    return distances


BY_WEIGHTS: dict[str, Callable[[Units, Tensors], np.ndarray]] = {
    each.__name__: each for each in (l1, l2, fpgm, fermat, gamma, beta)
}
