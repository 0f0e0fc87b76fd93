"""How much worse one model is than another on the same examples, and how sure that is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtri, stdtrit

from secateurs._evaluate.figures import Verdict

_GROUPS = 256
_TWO_SIDED, _ONE_SIDED, _POWER = 0.975, 0.95, 0.8


@dataclass(frozen=True)
class Paired:
    original: float
    candidate: float
    drop: float  # positive when the candidate is worse
    examples: int
    standard_error: float | None = None
    interval: tuple[float, float] | None = None  # 95%
    bounds: tuple[float, float] | None = None  # each one-sided, at 95%
    flips: tuple[int, int] | None = None  # lost and gained, if each example is right or wrong


def score(lost: Any, gained: Any, count: Any, drop: Any) -> Any:
    """Tango's statistic, which is standard normal if `drop` is the true one."""
    spread = np.maximum(_spread(lost / count, gained / count, drop), 1e-150)
    return (lost - gained - count * drop) / (np.sqrt(count) * spread)


def _spread(lost: Any, gained: Any, drop: Any) -> Any:
    linear = (2 - lost + gained) * drop - lost - gained
    root = np.sqrt(np.maximum(linear**2 + 8 * gained * drop * (1 - drop), 0))
    return np.sqrt(np.maximum((root - linear) / 2 + drop * (1 - drop), 0))


def score_interval(lost: Any, gained: Any, count: Any, level: float = _TWO_SIDED) -> np.ndarray:
    """The lower and the upper end, along a new first axis. It stays wide when nothing flips."""
    wanted = np.multiply.outer([1, -1], np.full(np.shape(lost), ndtri(level)))
    low, high = np.full_like(wanted, -1), np.ones_like(wanted)
    for _ in range(40):
        middle = (low + high) / 2
        above = score(lost, gained, count, middle) > wanted
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return (low + high) / 2


def paired_outcomes(original: np.ndarray, candidate: np.ndarray) -> Paired:
    """For examples that are each right (1) or wrong (0)."""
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
    """A function of sums over examples, for both models, and the standard error of their gap.

    Each side is a list of arrays, dense or sparse, with a row for each example.
    """
    count = original[0].shape[0]
    groups = min(count, _GROUPS)
    group_of = np.random.default_rng(0).permutation(count) % groups
    members = sparse.csr_array((np.ones(count), (group_of, np.arange(count))))
    whole, partial = [], []
    with np.errstate(all="ignore"):
        for columns in (original, candidate):
            sums = [members @ column for column in columns]
            sums = [each.toarray() if sparse.issparse(each) else each for each in sums]
            whole.append(value(*(each.sum(0) for each in sums)))
            partial.append(value(*(each.sum(0) - each for each in sums)))
        return whole[0], whole[1], np.sqrt((groups - 1) * np.var(partial[0] - partial[1], axis=0))


def half_width(error: Any, count: Any, trials: Any, level: float = _TWO_SIDED) -> Any:
    """A share of so many `trials` allows for flips that are too rare to have been seen."""
    square = ndtri(level) ** 2
    freedom = np.minimum(count, _GROUPS) - 1
    return np.hypot(stdtrit(freedom, level) * error, square / (trials + square))


def paired_sums(
    value: Callable[..., Any],
    original: Sequence[Any],
    candidate: Sequence[Any],
    lower_is_better: bool = False,
    trials: float = math.inf,
) -> Paired:
    before, after, error = map(float, jackknife(value, original, candidate))
    drop, count = after - before if lower_is_better else before - after, original[0].shape[0]
    if count < 2 or not math.isfinite(error):
        return Paired(before, after, drop, count)
    wide, narrow = (float(half_width(error, count, trials, p)) for p in (_TWO_SIDED, _ONE_SIDED))
    interval, bounds = (drop - wide, drop + wide), (drop - narrow, drop + narrow)
    return Paired(before, after, drop, count, error, interval, bounds)


def verdict(paired: Paired, max_drop: float) -> Verdict:
    if not math.isfinite(paired.drop):
        return "fail" if math.isfinite(paired.original) else "undecided"
    if paired.bounds is None:
        return "undecided"
    low, high = paired.bounds
    return "pass" if high <= max_drop else "fail" if low > max_drop else "undecided"


def examples_needed(paired: Paired, max_drop: float) -> int | None:
    """For an 80% chance of a verdict, if the drop stays as it was seen. None if no number will."""
    if paired.standard_error is None or paired.bounds is None:
        return None
    count = paired.examples
    # A drop that sits on the limit would need examples without end.
    gap = max(abs(max_drop - paired.drop), paired.standard_error / 10)
    if gap == 0:
        return None
    seen = assumed = paired.standard_error * math.sqrt(count)
    if paired.flips:
        assumed = _spread(paired.flips[0] / count, paired.flips[1] / count, min(max_drop, 1))
    needed = ((ndtri(_ONE_SIDED) * assumed + ndtri(_POWER) * seen) / gap) ** 2
    if not paired.flips:
        needed = max(needed, count * (paired.bounds[1] - paired.drop) / gap)
    return max(math.ceil(needed), count + 1)
