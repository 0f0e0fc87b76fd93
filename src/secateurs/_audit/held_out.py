"""The examples that neither choose nor repair a cut, with the metric that judges them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from secateurs._audit.findings.subgroups import Subgroups
from secateurs._audit.own_metric import MetricFunction
from secateurs._audit.task_metrics.choice import TaskScoring
from secateurs._data.batches import Batch
from secateurs._data.spool import Spool


@dataclass(frozen=True)
class HeldOut:
    batches: Iterable[Batch]  # for the report; unless they are a Spool, they can be read only once
    origin: str
    set_aside: Spool[Batch]  # from `data`, which training must not see
    metric: str | MetricFunction | None
    scoring: TaskScoring | None  # of the task's own metric
    notes: tuple[str, ...]
    for_metric: Any  # the report's part of the user's own data, for a metric function
    for_search: Any  # the part that steers `max_drop`: batches, or the user's own data
    count: int = 0  # of the examples in `batches`, or 0 if that is not known
    subgroups: Subgroups = field(default_factory=dict)  # by each example's `index`
    data: Any = None  # which `index` counts in, and which may still hold the raw texts
