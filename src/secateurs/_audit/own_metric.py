"""Comparing two models by the user's metric function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from secateurs._audit.metrics.paired import Paired, paired_means, paired_outcomes
from secateurs._data import trees
from secateurs._data.isolation import isolated
from secateurs._errors import SecateursError, summarise

MetricFunction = Callable[[nn.Module, Any], Any]

MOST_CALLS = 16
_LEAST_VALUES = 8  # for a standard error that can be trusted
_STANDARD_ERRORS_PER_DROP = 4


def function_name(function: Callable[..., Any], unnamed: str = "metric") -> str:
    name = getattr(function, "__name__", unnamed)
    return name if name.isidentifier() else unnamed


def compare_by_function(
    metric: MetricFunction,
    models: Sequence[Callable[[], nn.Module]],
    data: Any,
    seed: int,
    to_resolve: float | None = None,
    own_data: Any = None,
) -> Paired:
    """Call `metric` on the original and the candidate, which `models` build, and compare them.

    A noisy metric is called again with the next seeds, until its standard error is small beside
    a drop of `to_resolve`. `own_data` is the candidate's, if it reads the data in its own way.
    """
    parts = data, data if own_data is None else own_data
    runs = [_values_of_both(metric, models, parts, seed)]
    paired = _pooled(runs)
    while to_resolve is not None and len(runs) < MOST_CALLS and not _is_precise(paired, to_resolve):
        again = _values_of_both(metric, models, parts, seed + len(runs))
        # Sorted, because the same values in another order add no information.
        if again.shape != runs[0].shape or (
            len(runs) == 1 and np.allclose(np.sort(again), np.sort(runs[0]), equal_nan=True)
        ):
            break
        paired = _pooled(runs := [*runs, again])
    return paired


def _is_precise(paired: Paired, drop: float) -> bool:
    if paired.standard_error is None or paired.examples < _LEAST_VALUES:
        return False
    return _STANDARD_ERRORS_PER_DROP * paired.standard_error <= drop


def _pooled(runs: list[np.ndarray]) -> Paired:
    """Compare over all calls. Values for each example are first averaged across the calls,
    because every call may have seen the same examples."""
    is_one_number = runs[0].shape[1] == 1
    before, after = np.hstack(runs) if is_one_number else np.mean(runs, 0)
    if len(before) == 1:
        # Rounded, or 0.95 - 0.94 would be more than 0.01.
        drop = float(f"{before[0] - after[0]:.12g}")
        return Paired(before[0].item(), after[0].item(), drop, 1, bounds=(drop, drop))
    if np.isin([before, after], (0, 1)).all():
        return paired_outcomes(before, after)
    return paired_means(before, after)


def _values_of_both(
    metric: MetricFunction,
    models: Sequence[Callable[[], nn.Module]],
    data: Sequence[Any],
    seed: int,
) -> np.ndarray:
    before, after = (metric_values(metric, models[n](), data[n], seed) for n in (0, 1))
    if not np.isfinite(before).all():
        raise SecateursError("The metric function returned NaN or infinity for the original.")
    if len(before) != len(after):
        raise SecateursError(
            f"The metric function returned {len(before)} numbers for the original and "
            f"{len(after)} for the candidate, so they cannot be paired."
        )
    return np.stack([before, after])


def metric_values(metric: MetricFunction, model: nn.Module, data: Any, seed: int) -> np.ndarray:
    """Call a metric function under `seed`, so that both models get the same random draws."""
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
