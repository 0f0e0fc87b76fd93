"""How metrics and costs are titled and printed.

A signed difference of a metric is always a drop, which is positive when the candidate is worse.
"""

from dataclasses import dataclass
from math import inf

from secateurs._report.figures import Figures, Interval
from secateurs._report.tables import count


@dataclass(frozen=True)
class MetricFormat:
    title: str
    is_percent: bool = False
    lower_is_better: bool = False
    unit: str = ""
    span: Interval | None = None  # its possible values, unless it is a share or an error

    def possible(self, drops: Interval, original: float) -> Interval:
        """Cut an interval to the drops from `original` that end at a value the metric can have."""
        usual = (0, inf) if self.lower_is_better else (0, 1) if self.is_percent else (-inf, inf)
        sign = 1 if self.lower_is_better else -1
        least, most = sorted(sign * end - sign * original for end in self.span or usual)
        return min(max(drops[0], least), most), min(max(drops[1], least), most)

    def value(self, number: float | None) -> str:
        if number is None:
            return "n/a"
        return f"{number:z.2%}" if self.is_percent else _four_digits(number) + self.unit

    def amount(self, difference: float, more_digits: int = 0) -> str:
        """Format a difference without its unit."""
        if self.is_percent:
            return f"{100 * difference:z.{2 + more_digits}f}"
        if abs(difference) >= 1000:
            return f"{difference:,.{more_digits}f}"
        return f"{difference:z.{3 + more_digits}g}"

    def with_unit(self, difference: float, more_digits: int = 0) -> str:
        return self.amount(difference, more_digits) + (" points" if self.is_percent else self.unit)

    def interval(self, ends: Interval) -> str:
        return " to ".join(map(self.amount, ends))

    def change(self, before: float | None, after: float | None) -> str:
        """Describe a change without a sign, such as "0.20 points worse"."""
        if before is None or after is None:
            return ""
        if self.amount(size := abs(after - before)) == self.amount(0):
            return "same"
        is_worse = (after > before) == self.lower_is_better
        return f"{self.with_unit(size)} {'worse' if is_worse else 'better'}"


_FORMATS = {
    "accuracy": MetricFormat("Accuracy", is_percent=True),
    "agreement": MetricFormat("Agreement", is_percent=True),
    "balanced_accuracy": MetricFormat("Balanced accuracy", is_percent=True),
    "top5": MetricFormat("Top-5 accuracy", is_percent=True),
    "f1": MetricFormat("F1", is_percent=True),
    "entity_f1": MetricFormat("Entity F1", is_percent=True),
    "squad_f1": MetricFormat("Answer F1", is_percent=True),
    "exact_match": MetricFormat("Exact match", is_percent=True),
    "iou": MetricFormat("IoU", is_percent=True),
    "map": MetricFormat("mAP", is_percent=True),
    "recall@10": MetricFormat("Recall@10", is_percent=True),
    "wer": MetricFormat("Word error rate", is_percent=True, lower_is_better=True),
    "output_error": MetricFormat("Output error", is_percent=True, lower_is_better=True),
    "mrr": MetricFormat("MRR", span=(0, 1)),
    "ndcg@10": MetricFormat("nDCG@10", span=(0, 1)),
    "spearman": MetricFormat("Spearman correlation", span=(-1, 1)),
    "psnr": MetricFormat("PSNR", unit=" dB"),
    "r2": MetricFormat("R²", span=(-inf, 1)),
    "cosine": MetricFormat("Cosine", span=(-1, 1)),
    "perplexity": MetricFormat("Perplexity", lower_is_better=True, span=(1, inf)),
    "rmse": MetricFormat("RMSE", lower_is_better=True),
    "mae": MetricFormat("MAE", lower_is_better=True),
    "mse": MetricFormat("MSE", lower_is_better=True),
    "nll": MetricFormat("NLL", lower_is_better=True),
    "divergence": MetricFormat("Divergence", lower_is_better=True),
}
PERCENT, PLAIN = MetricFormat("", is_percent=True), MetricFormat("")


def is_known_metric(name: str) -> bool:
    return name in _FORMATS


def metric_format(name: str | None) -> MetricFormat:
    return _FORMATS.get(name or "") or MetricFormat(name or "metric")


def verdict_format(figures: Figures) -> MetricFormat:
    """Return the format of the verdict's metric. A function never gets a built-in metric's."""
    if figures.metric_is_function:
        return MetricFormat(f"{figures.metric_name}()")
    return metric_format(figures.metric_name)


def cost(number: float, unit: str) -> str:
    """Format a count, or a quantity with enough digits for two of them to give their ratio."""
    return f"{_four_digits(number)} {unit}" if unit else count(number)


def _four_digits(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1e4 else f"{number:z#.4g}".rstrip(".")
