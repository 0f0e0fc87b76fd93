"""The metrics that have names. Each is a function of sums over the examples."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from secateurs._audit.metrics.paired import Paired, paired_outcomes, paired_sums

Columns = dict[str, Any]  # arrays, dense or sparse, with a row for each example


@dataclass(frozen=True)
class Metric:
    """A metric as a function of the sums of some columns."""

    columns: tuple[str, ...]
    value: Callable[..., Any]
    lower_is_better: bool = False
    is_share: bool = False  # of answers that are right or wrong

    @property
    def weight(self) -> str:
        """The column that says how many answers of each example count."""
        return "ranked" if "ranked" in self.columns else "count"

    def compare(self, original: Columns, candidate: Columns) -> Paired:
        """Both models' values, and the paired interval of the drop between them."""
        counts = original[self.weight]
        rows = np.flatnonzero(counts)
        before, after = ([side[n][rows] for n in self.columns] for side in (original, candidate))
        if self.is_share and self.value is np.divide and counts.max() == 1:
            return paired_outcomes(before[0], after[0])
        trials = counts.sum() if self.is_share else math.inf
        by_class = self.columns == CLASS_COUNTS
        return paired_sums(self.value, before, after, self.lower_is_better, trials, by_class)


def class_recall(found: Any, predicted: Any, present: Any) -> Any:
    return found / present


def class_f1(found: Any, predicted: Any, present: Any) -> Any:
    return 2 * found / (predicted + present)


def class_iou(found: Any, predicted: Any, present: Any) -> Any:
    return found / (predicted + present - found)


def _macro_average(by_class: Callable[..., Any]) -> Metric:
    """The macro average of a metric of each class, over the classes where it is defined."""

    def mean(*counts: Any) -> Any:
        values = by_class(*counts)
        return np.nansum(values, -1) / np.isfinite(values).sum(-1)

    return Metric(CLASS_COUNTS, mean, is_share=True)


def _r2(squared_error: Any, total: Any, squares: Any, count: Any) -> Any:
    means = np.square(total).sum(-1) * total.shape[-1] / count
    return 1 - squared_error / (squares - means)


def largest_relative_error(errors: Any, sizes: Any) -> Any:
    """The largest root mean square error among the parts on the last axis, relative to their size.

    A part that is zero in the original has no size, so any real change in it counts as 100%.
    """
    has_size = sizes > 0
    shares = np.where(has_size, errors / np.where(has_size, sizes, 1), errors > 1e-12)
    return np.sqrt(shares.max(-1).clip(0))


# For each class: its true positives, its predictions and its labels.
CLASS_COUNTS = ("found", "predicted", "present")
METRICS = {
    "accuracy": Metric(("right", "count"), np.divide, is_share=True),
    "top5": Metric(("in_top5", "count"), np.divide, is_share=True),
    "balanced_accuracy": _macro_average(class_recall),
    "f1": _macro_average(class_f1),
    "iou": _macro_average(class_iou),
    "nll": Metric(("nll", "count"), np.divide, lower_is_better=True),
    "perplexity": Metric(("nll", "count"), lambda nll, n: np.exp(nll / n), lower_is_better=True),
    "agreement": Metric(("agreed", "count"), np.divide, is_share=True),
    "divergence": Metric(("divergence", "count"), np.divide, lower_is_better=True),
    "r2": Metric(("squared_error", "total", "squares", "count"), _r2),
    "mse": Metric(("squared_error", "count"), np.divide, lower_is_better=True),
    "rmse": Metric(("squared_error", "count"), lambda s, n: np.sqrt(s / n), lower_is_better=True),
    "mae": Metric(("absolute_error", "count"), np.divide, lower_is_better=True),
    "cosine": Metric(("cosine", "count"), np.divide),
    "recall@10": Metric(("recalled", "ranked"), np.divide, is_share=True),
    "output_error": Metric(
        ("part_errors", "part_sizes"), largest_relative_error, lower_is_better=True
    ),
}
POSITIVE_F1 = Metric(CLASS_COUNTS, lambda *counts: class_f1(*counts)[..., 1], is_share=True)
