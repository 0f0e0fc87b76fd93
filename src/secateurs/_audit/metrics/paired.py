"""Paired confidence intervals for the drop from one model to another, and the verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from secateurs._report.figures import Verdict
from secateurs._report.numbers import metric_format

_GROUPS = 256  # of examples, which the jackknife leaves out in turn
_RECOMPUTED_GROUPS = 32  # the same, for a metric that must be computed anew each time
_TWO_SIDED, _ONE_SIDED, _POWER = 0.975, 0.95, 0.8
_RAREST = 4  # classes that unseen errors are tried in: no level allows for more errors than this
# Where a metric has no bounds, the largest errors tend to be missing from the sample. So it allows
# for this many times as many outliers, if its variance comes from many examples and if from one.
# The factors were chosen by simulation, to keep false passes under 5%.
_TAIL_FACTORS = (5, 14)


@dataclass(frozen=True)
class Paired:
    """One metric for two models on the same examples."""

    original: float
    candidate: float
    drop: float  # positive when the candidate is worse
    examples: int
    standard_error: float | None = None
    interval: tuple[float, float] | None = None  # 95%
    bounds: tuple[float, float] | None = None  # each one-sided, at 95%
    flips: tuple[int, int] | None = None  # lost and gained, if each example is right or wrong

    def within_range(self, name: str) -> "Paired":
        """Cut the intervals to what the metric of this name can be."""
        if not (self.interval and self.bounds and math.isfinite(self.original)):
            return self
        metric = metric_format("accuracy" if self.flips else name)
        interval, bounds = (metric.possible(x, self.original) for x in (self.interval, self.bounds))
        return replace(self, interval=interval, bounds=bounds)


def score_statistic(lost: Any, gained: Any, count: Any, drop: Any) -> Any:
    """Return Tango's score statistic, which is standard normal if `drop` is the true one."""
    deviation = np.maximum(_null_deviation(lost / count, gained / count, drop), 1e-150)
    return (lost - gained - count * drop) / (np.sqrt(count) * deviation)


def _null_deviation(lost: Any, gained: Any, drop: Any) -> Any:
    """Estimate the standard deviation of one example's change, given that the mean is `drop`."""
    linear = (2 - lost + gained) * drop - lost - gained
    root = np.sqrt(np.maximum(linear**2 + 8 * gained * drop * (1 - drop), 0))
    return np.sqrt(np.maximum((root - linear) / 2 + drop * (1 - drop), 0))


def score_interval(lost: Any, gained: Any, count: Any, level: float = _TWO_SIDED) -> np.ndarray:
    """Invert the score test by bisection, and return the two ends along a new first axis."""
    wanted = np.multiply.outer([1, -1], np.full(np.shape(lost), ndtri(level)))
    low, high = np.full_like(wanted, -1), np.ones_like(wanted)
    for _ in range(40):
        middle = (low + high) / 2
        above = score_statistic(lost, gained, count, middle) > wanted
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return (low + high) / 2


def paired_outcomes(original: np.ndarray, candidate: np.ndarray) -> Paired:
    """Compare two models on examples that are each right (1) or wrong (0)."""
    count = len(original)
    lost, gained = int((original > candidate).sum()), int((original < candidate).sum())
    drop = (lost - gained) / count
    return Paired(
        int(original.sum()) / count,
        int(candidate.sum()) / count,
        drop,
        count,
        math.sqrt(((lost + gained) / count - drop**2) / count),
        tuple(score_interval(lost, gained, count).tolist()),
        tuple(score_interval(lost, gained, count, _ONE_SIDED).tolist()),
        (lost, gained),
    )


def jackknife(
    value: Callable[..., Any], original: Sequence[Any], candidate: Sequence[Any]
) -> tuple[Any, Any, Any]:
    """Return a metric for both models, and the jackknife standard error of their difference.

    Each side is a list of arrays, dense or sparse, with a row for each example. The metric is
    `value` applied to their sums over the examples.
    """
    before, after, influence = _influence(value, original, candidate)
    return before, after, _standard_error(influence)


def _influence(
    value: Callable[..., Any], original: Sequence[Any], candidate: Sequence[Any]
) -> tuple[Any, Any, np.ndarray]:
    """Return both metrics, and how much each random group of examples adds to their difference."""
    count = original[0].shape[0]
    groups = min(count, _GROUPS)
    group_of = np.random.default_rng(0).permutation(count) % groups
    members = sparse.csr_array((np.ones(count), (group_of, np.arange(count))))
    whole, left_out = [], []
    with np.errstate(all="ignore"):
        for columns in (original, candidate):
            sums = [members @ column for column in columns]
            sums = [each.toarray() if sparse.issparse(each) else each for each in sums]
            whole.append(value(*(each.sum(0) for each in sums)))
            left_out.append(value(*(each.sum(0) - each for each in sums)))
        differences = left_out[0] - left_out[1]
        return whole[0], whole[1], differences.mean(0) - differences


def _standard_error(influence: np.ndarray) -> Any:
    with np.errstate(all="ignore"):
        return np.sqrt((len(influence) - 1) * np.square(influence).mean(0))


def half_width(error: Any, count: Any, trials: Any, level: float = _TWO_SIDED) -> Any:
    """Return half the width of a t interval over `count` examples.

    For a share of `trials` answers, it is widened for errors that are too rare to have been seen.
    """
    square = ndtri(level) ** 2
    freedom = np.minimum(count, _GROUPS) - 1
    return np.hypot(stdtrit(freedom, level) * error, square / (trials + square))


def paired_sums(
    value: Callable[..., Any],
    original: Sequence[Any],
    candidate: Sequence[Any],
    lower_is_better: bool = False,
    trials: float = math.inf,
    by_class: bool = False,
) -> Paired:
    """Compare two models by a function of sums over the examples, as `jackknife` takes them.

    A jackknife alone is too sure when the drop comes from a few examples, so each end of its
    interval is moved out to allow for more such examples than the sample happened to hold.

    Args:
        trials: For a metric between 0 and 1, how many answers it rests on.
        by_class: Whether each side holds the true positives, predictions and labels of each class.
    """
    before, after, influence = _influence(value, original, candidate)
    before, after, count = float(before), float(after), original[0].shape[0]
    drop = after - before if lower_is_better else before - after
    error = float(_standard_error(influence))
    if count < 2 or not math.isfinite(error):
        return Paired(before, after, drop, count)
    harm = -influence if lower_is_better else influence
    class_errors = _class_error_costs(value, original, candidate) if by_class else np.empty(0)

    def ends(level: float) -> tuple[float, float]:
        # The rule of three: so many events can be expected although none was seen.
        unseen = -math.log(1 - level)
        shares = (unseen - np.arange(len(class_errors))).clip(0, 1)
        least = max(unseen / (trials + unseen), float(shares @ class_errors))
        normal = float(half_width(error, count, math.inf, level))

        def margin(changes: np.ndarray) -> float:
            rare = max(least, unseen * _outlier_size(changes, math.isfinite(trials)))
            # For a count of equal events, this is close to the exact Poisson bound.
            return rare / 2 + math.hypot(normal, rare / 2)

        return drop - margin(-harm), drop + margin(harm)

    return Paired(before, after, drop, count, error, ends(_TWO_SIDED), ends(_ONE_SIDED))


def paired_means(original: np.ndarray, candidate: np.ndarray, trials: float = math.inf) -> Paired:
    """Compare two models by the mean of one value for each example. Higher is better."""
    ones = np.ones(len(original))
    return paired_sums(np.divide, [original, ones], [candidate, ones], trials=trials)


def paired_statistic(
    values: Callable[[np.ndarray], tuple[float, float]], count: int, trials: float
) -> Paired:
    """Compare two models by a metric that is not a function of sums, with a grouped jackknife.

    `values` returns both models' metric on the examples that a mask keeps; higher is better.
    The interval allows for harm that is too rare to have been seen in `trials` answers.
    """
    before, after = values(np.ones(count, bool))
    drop, groups = before - after, min(count, _RECOMPUTED_GROUPS)
    if groups < 3:
        return Paired(before, after, drop, count)
    group_of = np.random.default_rng(0).permutation(count) % groups
    left_out = np.array([values(group_of != group) for group in range(groups)]).T
    # Tukey's pseudo-values behave like independent examples. These are centred on the metric.
    centred = (groups - 1) * (left_out.mean(1, keepdims=True) - left_out)
    paired = paired_means(before + centred[0], after + centred[1], trials)
    return replace(paired, original=before, candidate=after, drop=drop, examples=count)


def _outlier_size(influence: np.ndarray, is_bounded: bool) -> float:
    """Return how much to allow for each unseen outlier. It is 0 unless the skew is positive."""
    if not (norm := float(np.linalg.norm(influence))):
        return 0.0
    # This is 1 if one outlier makes all the variance, and 1 / sqrt(k) if k equal ones do.
    skew = max(float(np.sum((influence / norm) ** 3)), 0)
    return skew * norm * (1 if is_bounded else float(np.interp(skew, (0, 1), _TAIL_FACTORS)))


def _class_error_costs(
    value: Callable[..., Any], original: Sequence[Any], candidate: Sequence[Any]
) -> np.ndarray:
    """Return what further answers that only the candidate misses would each add to the drop.

    They are tried in the rarest classes, where they weigh most. The largest comes first.
    """
    old, new = ([np.ravel(column.sum(0)) for column in side] for side in (original, candidate))
    labels = old[2]
    present = np.flatnonzero(labels)
    rarest = present[np.argsort(labels[present])[:_RAREST]]
    # (how many are added, the class that they are added to, all classes)
    added = np.multiply.outer(np.arange(_RAREST + 1), rarest[:, None] == np.arange(len(labels)))
    with np.errstate(all="ignore"):
        before = value(*(column + added for column in old))
        after = value(new[0] + 0 * added, new[1] + 0 * added, new[2] + added)
    return -np.sort(-np.diff(before - after, axis=0).clip(0), axis=None)


def verdict(paired: Paired, max_drop: float) -> Verdict:
    """Pass if the upper bound is within `max_drop`, and fail if the lower bound is beyond it."""
    if not math.isfinite(paired.drop):
        return "fail" if math.isfinite(paired.original) else "undecided"
    if paired.bounds is None:
        return "undecided"
    low, high = paired.bounds
    return "pass" if high <= max_drop else "fail" if low > max_drop else "undecided"


def examples_needed(paired: Paired, max_drop: float) -> int | None:
    """Estimate how many examples give an 80% chance of a verdict, if the drop stays as it is."""
    if paired.standard_error is None or paired.bounds is None:
        return None
    count = paired.examples
    # A drop that sits on the limit would need examples without end.
    gap = max(abs(max_drop - paired.drop), paired.standard_error / 10)
    if gap == 0:
        return None
    seen = assumed = paired.standard_error * math.sqrt(count)
    if paired.flips:
        assumed = _null_deviation(
            paired.flips[0] / count, paired.flips[1] / count, min(max_drop, 1)
        )
    needed = ((ndtri(_ONE_SIDED) * assumed + ndtri(_POWER) * seen) / gap) ** 2
    if not paired.flips:
        bound = paired.bounds[0] if paired.drop > max_drop else paired.bounds[1]
        needed = max(needed, count * abs(bound - paired.drop) / gap)
    return max(math.ceil(needed), count + 1)
