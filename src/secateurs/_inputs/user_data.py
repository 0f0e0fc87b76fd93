"""`data` and `eval_data` in the user's own form, and holding part of them out for a metric."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from secateurs._audit.own_metric import MetricFunction, metric_values
from secateurs._audit.task_metrics.choice import TaskScoring
from secateurs._data.batches import Reader
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy
from secateurs._data.sources import open_source
from secateurs._data.split import split
from secateurs._errors import SecateursError, option_name
from secateurs._search.budget import Budget

HELD_OUT = 0.25  # of data that is split in the form in which it came


@dataclass(frozen=True)
class UserData:
    calibration: Any
    evaluation: Any
    for_metric: Any = None  # what a metric function gets for the report
    for_search: Any = None  # and for the search
    notes: tuple[str, ...] = ()
    scoring: TaskScoring | None = None
    origin: str = "eval_data"  # of the examples that come as evaluation data


def split_for_metric(
    given: UserData, metric: MetricFunction, read: Reader, budget: Budget, seed: int
) -> UserData:
    """Hold out data for a metric function, and check that the model or the function reads it."""
    data, held, for_search = given.calibration, given.evaluation, None
    if held is None:
        held, data = split(data, HELD_OUT, seed, read.required_arguments())
    held = list(held) if isinstance(held, Iterator) else held
    if budget.wants_fastest:
        for_search, held = split(held, 0.5, seed, read.required_arguments())
    try:
        with isolated(seed):
            open_source(held, read, "eval_data")
    except SecateursError as unread:
        try:
            metric_values(metric, own_copy(read.model), held, seed)
        except SecateursError as error:
            raise SecateursError(f"{unread}\n{error}") from error
        note = (
            f"The model cannot read {option_name('eval_data')}, so only your metric did. The other "
            "figures are from examples that were set aside from data."
        )
        return UserData(data, None, held, for_search, (note,))
    return UserData(data, held, held, for_search)
