"""Whether the original model does any better on the labels than guessing would.

If it does not, the labels or the preprocessing are wrong, and no drop in a metric means anything.
"""

import math

import numpy as np
from scipy.special import entr, ndtri

from secateurs._audit.metrics.named import CLASS_COUNTS, METRICS
from secateurs._audit.outputs.measurements import Measurements

_LEAST_PREDICTIONS = 20  # a good model can score badly on fewer by bad luck
_SIGNIFICANT = ndtri(0.99)
_USEFUL_KAPPA = 0.5


def chance_warning(measurements: Measurements, metric: str) -> str | None:
    """A sentence that says so if the original is at or below chance, and else None."""
    if not measurements.task.labelled or metric in ("agreement", "divergence"):
        return None
    if measurements.original["count"].sum() < _LEAST_PREDICTIONS:
        return None
    if measurements.task.name == "regression":
        finding = _regression(measurements)
    elif "present" in measurements.original:
        finding = _classes(measurements, metric)
    else:
        finding = _vocabulary(measurements)
    return finding and (
        f"The original model does no better than chance on these examples: {finding}. The labels "
        f"or the preprocessing are probably wrong, so {metric} cannot show what was lost."
    )


def _regression(measurements: Measurements) -> str | None:
    metric = METRICS["r2"]
    with np.errstate(all="ignore"):
        r2 = metric.value(*(measurements.original[name].sum(0) for name in metric.columns))
    is_at_chance = -math.inf < r2 <= 0
    return f"its R² is {r2:.3g}, and the labels' mean would score 0" if is_at_chance else None


def _vocabulary(measurements: Measurements) -> str | None:
    columns, size = measurements.original, measurements.classes
    if "nll" not in columns:
        return None
    perplexity = math.exp(min(columns["nll"].sum() / columns["count"].sum(), 700))
    if perplexity < 0.99 * size:
        return None
    return f"its perplexity is {perplexity:,.6g}, and a uniform guess would score {size:,}"


def _classes(measurements: Measurements, metric: str) -> str | None:
    """Compare the accuracy with that of the same predictions shuffled, by Cohen's kappa.

    Comparing with the largest class's share would condemn good models of rare classes.
    """
    columns = measurements.original
    count = columns["count"].sum()
    accuracy = columns["right"].sum() / count
    predicted, present = (_class_shares(measurements, name) for name in CLASS_COUNTS[1:])
    if metric == "nll" and columns["nll"].sum() / count < entr(present).sum(1).mean():
        return None  # Its probabilities are informative, even if the likeliest class is not.

    expected = (predicted * present).sum(1)
    variance = expected + expected**2 - (predicted * present * (predicted + present)).sum(1)
    standard_error = math.sqrt(max(variance.mean(), 0) / count)
    guessing, outside_largest = expected.mean(), count * (1 - present.max(1)).mean()
    if outside_largest < 1:
        # With one class among the labels, shuffling the predictions changes nothing.
        guessing = 1 / max(present.shape[1], 2)
        is_at_chance = accuracy <= guessing
    else:
        kappa = (accuracy - guessing) / (1 - guessing)
        is_above = accuracy - guessing > _SIGNIFICANT * standard_error + 1e-9
        could_be_useful = kappa + outside_largest**-0.5 >= _USEFUL_KAPPA
        is_at_chance = not (is_above or could_be_useful)
    if not is_at_chance:
        return None
    return f"its accuracy is {accuracy:.1%}, and guessing would score {guessing:.1%}"


def _class_shares(measurements: Measurements, column: str) -> np.ndarray:
    """Each class's share of the column, with a row for each independent choice."""
    counts, total = measurements.original[column].sum(0), measurements.original["count"].sum()
    if not measurements.task.independent:
        return counts[None] / total
    yes = (counts * len(counts) / total).clip(max=1)
    return np.stack([1 - yes, yes], 1)
