"""Whether a result is ruined, for a user who has set no limit on the drop."""

from secateurs._report.figures import Figures
from secateurs._report.numbers import verdict_format

_TEN_POINTS, _A_QUARTER = 0.1, 0.25
# A quarter of the answers changed, or of the outputs' variance; and twice the squared error.
_LIMITS = {"agreement": _A_QUARTER, "cosine": _A_QUARTER, "recall@10": 2 * _A_QUARTER}
_LIMITS |= {"output_error": _A_QUARTER**0.5, "psnr": 3.0}


def is_ruinous(figures: Figures) -> bool:
    """Whether the result has surely lost over 10 points, or the like in its own metric."""
    if figures.destroyed_outputs or (figures.verdict == "fail" and figures.drop is None):
        return True
    if figures.drop is None:
        return False
    surely = figures.drop_bounds[0] if figures.drop_bounds else figures.drop
    if figures.metric_name == "divergence":  # No one knows nats, so the changed answers count.
        churn, count = figures.churn or 0, figures.predictions or 1
        return churn - 1.645 * (churn * (1 - churn) / count) ** 0.5 > _A_QUARTER
    return surely > _limit(figures)


def _limit(figures: Figures) -> float:
    metric, before = verdict_format(figures), figures.original.metric or 0
    if figures.metric_is_function:  # Its units are unknown. A negative one is probably an error.
        return _TEN_POINTS * before if before > 0 else -before
    if figures.metric_name in _LIMITS:
        return _LIMITS[figures.metric_name]
    if metric.lower_is_better and not metric.is_percent:
        return before  # An error or a perplexity has doubled.
    return _TEN_POINTS if figures.labelled else _A_QUARTER
