"""Criteria that need no data."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from secateurs._papers.units import Tensors, Units

_WEISZFELD_STEPS = 100


def l1(units: Units, tensors: Tensors) -> np.ndarray:
    return units.total(units.filters, lambda place: place.rows(tensors).abs().sum(1))


def l2(units: Units, tensors: Tensors) -> np.ndarray:
    return units.total(units.filters, lambda place: place.rows(tensors).square().sum(1)) ** 0.5


def fpgm(units: Units, tensors: Tensors) -> np.ndarray:
    return np.hstack([torch.cdist(each, each).sum(1) for each in units.filter_matrices(tensors)])


def fermat(units: Units, tensors: Tensors) -> np.ndarray:
    return np.hstack([*map(_from_geometric_median, units.filter_matrices(tensors))])


def gamma(units: Units, tensors: Tensors) -> np.ndarray:
    return units.mean(units.scales, lambda place: place.rows(tensors).abs()[:, 0])


def beta(units: Units, tensors: Tensors) -> np.ndarray:
    return units.mean(units.shifts, lambda place: place.rows(tensors).abs()[:, 0])


def _from_geometric_median(rows: Tensor) -> Tensor:
    distances = torch.ones(len(rows))
    for _ in range(_WEISZFELD_STEPS):
        pulls = 1 / distances.clamp_min(1e-12)
        distances = (rows - pulls @ rows / pulls.sum()).norm(dim=1)
    return distances


BY_WEIGHTS: dict[str, Callable[[Units, Tensors], np.ndarray]] = {
    each.__name__: each for each in (l1, l2, fpgm, fermat, gamma, beta)
}
