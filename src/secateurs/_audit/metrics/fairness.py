"""How unequally a model's mistakes fall on groups.

Zhang et al., Fairer Machine Learning Through Multi-objective Evolutionary Learning (2021).
"""

import math

import numpy as np


def between_group_index(benefits: np.ndarray, groups: np.ndarray) -> float:
    """The part of the generalised entropy index (alpha = 2) that lies between the groups."""
    mean = benefits.mean()
    if mean == 0:
        return math.nan
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    means = np.bincount(numbers, benefits) / sizes
    return float(np.average((means / mean - 1) ** 2, weights=sizes) / 2)
