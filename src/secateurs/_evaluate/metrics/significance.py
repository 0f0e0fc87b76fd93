"""Tests of harm, and their correction for being many."""

from typing import Any

import numpy as np
from scipy.special import bdtr

LEVEL = 0.05


def harm_p_value(worse: Any, better: Any) -> Any:
    """The exact one-sided sign test. For right and wrong answers it is McNemar's."""
    worse, better = np.asarray(worse, np.int64), np.asarray(better, np.int64)
    return bdtr(better, worse + better, 0.5)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Adjusted, so that a level bounds the chance of any false alarm among them all."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)
