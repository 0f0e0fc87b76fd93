"""The sign test for harm, and Holm's correction for multiple tests."""

from typing import Any

import numpy as np
from scipy.special import bdtr

LEVEL = 0.05


def harm_p_value(worse: Any, better: Any) -> Any:
    """Return the p-value of the exact one-sided sign test, which is McNemar's for accuracy."""
    worse, better = np.asarray(worse, np.int64), np.asarray(better, np.int64)
    return bdtr(better, worse + better, 0.5)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Adjust p-values by Holm's method, which bounds the family-wise error rate."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
