"""Spearman's rank correlation between a model's similarities and the true ones."""

import numpy as np
import scipy

from secateurs._audit.metrics.paired import paired_statistic
from secateurs._audit.task_metrics.interface import (
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._audit.task_metrics.pair_scores import read_pairs, scored_pairs
from secateurs._errors import SecateursError


def _score(predictions: list[Prediction], context: TaskContext) -> TaskScore:
    pairs = scored_pairs(predictions)
    old, new = np.array([p.original for p in pairs]), np.array([p.candidate for p in pairs])
    truth = np.array([p.original if p.label is None else p.label for p in pairs])
    if len(np.unique(truth)) < 2:
        raise SecateursError("metric='spearman' needs pairs whose similarities are not all equal.")

    def correlations(kept: np.ndarray) -> tuple[float, float]:
        return _correlation(truth[kept], old[kept]), _correlation(truth[kept], new[kept])

    paired = paired_statistic(correlations, len(pairs), trials=len(pairs))
    return TaskScore(paired, at_chance=paired.original <= 0)


def _correlation(truth: np.ndarray, scores: np.ndarray) -> float:
    # Constant scores rank nothing. SciPy would warn and return NaN.
    varies = np.ptp(truth) and np.ptp(scores)
    return float(scipy.stats.spearmanr(truth, scores).statistic) if varies else 0.0


SPEARMAN = MetricDefinition("spearman", "similarity", "pairs", read_pairs, _score)
