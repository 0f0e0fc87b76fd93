"""Comparing two models by the user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from secateurs._data import trees
from secateurs._data.isolation import isolated
from secateurs._errors import SecateursError, summarise
from secateurs._evaluate.metrics.paired import Paired, paired_outcomes, paired_sums

MetricFunction = Callable[[nn.Module, Any], Any]

MOST_CALLS = 16
_LEAST_VALUES = 8  # to trust their spread
_ERRORS_IN_A_DROP = 4


def function_name(function: Callable[..., Any], unnamed: str = "metric") -> str:
    name = getattr(function, "__name__", unnamed)
    return name if name.isidentifier() else unnamed


def compare_by_function(
    metric: MetricFunction,
    models: Sequence[Callable[[], nn.Module]],
    data: Any,
    seed: int,
    to_resolve: float | None = None,
) -> Paired:
    """`models` make the original and the candidate. A noisy metric is called again, with the next
    seeds, until a drop of `to_resolve` stands out from its noise."""
    runs = [_both(metric, models, data, seed)]
    paired = _pooled(runs)
    while to_resolve is not None and len(runs) < MOST_CALLS and not _is_sharp(paired, to_resolve):
        again = _both(metric, models, data, seed + len(runs))
        # Sorted, because a shuffled loader is no noise.
        if again.shape != runs[0].shape or (
            len(runs) == 1 and np.allclose(np.sort(again), np.sort(runs[0]), equal_nan=True)
        ):
            break
        paired = _pooled(runs := [*runs, again])
    return paired


def _is_sharp(paired: Paired, drop: float) -> bool:
    if paired.standard_error is None or paired.examples < _LEAST_VALUES:
        return False
    return _ERRORS_IN_A_DROP * paired.standard_error <= drop


def _pooled(runs: list[np.ndarray]) -> Paired:
    """Many values a call may be of the same examples each time, so they are averaged in place."""
    is_one_number = runs[0].shape[1] == 1
    before, after = np.hstack(runs) if is_one_number else np.mean(runs, 0)
    if len(before) == 1:
        # Rounded, or 0.95 - 0.94 would be more than 0.01.
        drop = float(f"{before[0] - after[0]:.12g}")
        return Paired(before[0].item(), after[0].item(), drop, 1, bounds=(drop, drop))
    if np.isin([before, after], (0, 1)).all():
        return paired_outcomes(before, after)
    ones = np.ones(len(before))
    return paired_sums(np.divide, [before, ones], [after, ones])


def _both(
    metric: MetricFunction, models: Sequence[Callable[[], nn.Module]], data: Any, seed: int
) -> np.ndarray:
    before, after = (metric_values(metric, make(), data, seed) for make in models)
    if not np.isfinite(before).all():
        raise SecateursError("The metric function returned NaN or infinity for the original.")
    if len(before) != len(after):
        raise SecateursError(
            f"The metric function returned {len(before)} numbers for the original and "
            f"{len(after)} for the candidate, so they cannot be paired."
        )
    return np.stack([before, after])


def metric_values(metric: MetricFunction, model: nn.Module, data: Any, seed: int) -> np.ndarray:
    """With the same random draws for each model, so that shuffles and episodes pair up."""
    try:
        with isolated(seed):
            given = metric(model, data)
    except Exception as error:
        raise SecateursError(
            f"The metric function failed with {summarise(error)}\n"
            "It is called as metric(model, data)."
        ) from error
    try:
        values = np.asarray(trees.mapped(torch.Tensor.tolist, given)).squeeze()
    except ValueError:
        values = np.empty(0)
    if values.dtype.kind not in "biuf" or values.ndim > 1 or not values.size:
        raise SecateursError(
            "The metric function must return one number, or one for each example, but returned "
            f"a {type(given).__name__} that is neither."
        )
    return np.atleast_1d(values).astype(float)
