"""A paired interval for a metric that is not a function of sums over the examples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from secateurs._audit.metrics.paired import Paired, paired_sums

_MOST_GROUPS = 32


def paired_statistic(
    values: Callable[[np.ndarray], tuple[float, float]], count: int, trials: float
) -> Paired:
    """Compare two models by a jackknife that leaves out one group of examples at a time.

    `values` returns both models' metric on the examples that a mask keeps; higher is better.
    The interval allows for harm that is too rare to have been seen in `trials` answers.
    """
    before, after = values(np.ones(count, bool))
    drop, groups = before - after, min(count, _MOST_GROUPS)
    if groups < 3:
        return Paired(before, after, drop, count)
    group_of = np.random.default_rng(0).permutation(count) % groups
    left_out = np.array([values(group_of != group) for group in range(groups)]).T
    # Tukey's pseudo-values behave like independent examples. These are centred on the metric.
    centred = (groups - 1) * (left_out.mean(1, keepdims=True) - left_out)
    ones = np.ones(groups)
    paired = paired_sums(
        np.divide, [before + centred[0], ones], [after + centred[1], ones], trials=trials
    )
    return replace(paired, original=before, candidate=after, drop=drop, examples=count)
