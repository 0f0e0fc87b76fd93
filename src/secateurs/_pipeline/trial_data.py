"""Held-out data for a metric: one part that steers a search, and one for the report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from secateurs._data import trees
from secateurs._data.batches import Batch, Reader
from secateurs._data.calls import Call, Predictor, checked_outputs
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy, throwaway
from secateurs._data.sources import open_source
from secateurs._data.split import split
from secateurs._data.spool import MEMORY_BYTES, Spool
from secateurs._errors import SecateursError
from secateurs._evaluate.drop import Drop, as_drop, measure_drop
from secateurs._evaluate.own_metric import (
    MOST_CALLS,
    MetricFunction,
    compare_by_function,
    function_name,
    metric_values,
)
from secateurs._pipeline.figures import deployed_predictor, disposable_module
from secateurs._pipeline.job import Examples, Job
from secateurs._runtimes.deployment import Deployment
from secateurs._store.fingerprint import fingerprint

Judge = Callable[[Deployment], Drop]

HELD_OUT = 0.25
_SEED = MOST_CALLS  # after the report's, so that its episodes are others


@dataclass(frozen=True)
class UserData:
    """Held out, in the form that the user's metric function takes."""

    search: Any = None
    report: Any = None
    are_examples: bool = True  # and not something only that function reads, such as seeds


def split_for_function(
    data: Any, eval_data: Any, searches: bool, seed: int
) -> tuple[Any, UserData]:
    """What is left to calibrate with, and the rest."""
    if eval_data is None:
        eval_data, data = split(data, HELD_OUT, seed)
    elif isinstance(eval_data, Iterator):
        eval_data = list(eval_data)
    return data, UserData(*split(eval_data, 0.5, seed)) if searches else UserData(None, eval_data)


def with_examples_known(own: UserData, metric: MetricFunction, read: Reader, seed: int) -> UserData:
    """Data that neither the model nor the function can read is refused before the long work."""
    try:
        with isolated(seed):
            open_source(own.report, read, "eval_data")
    except SecateursError as unread:
        try:
            metric_values(metric, own_copy(read.model), own.report, seed)
        except SecateursError as error:
            raise SecateursError(f"{unread}\n{error}") from error
        return replace(own, are_examples=False)
    return own


def split_examples(examples: Examples, halved: bool) -> tuple[Spool[Batch], Examples]:
    """Every other example for the search, if `halved`. Both parts can be read many times."""
    search, report = Spool[Batch](), Spool[Batch]()
    for number, batch in enumerate(examples.evaluation):
        if halved and examples.divisible and batch.size > 1:
            search.append(batch.rows(range(0, batch.size, 2)))
            report.append(batch.rows(range(1, batch.size, 2)))
        else:
            (search if halved and number % 2 == 0 else report).append(batch)
    if not report:
        raise SecateursError("max_drop needs held-out examples, and there is only one. Pass more.")
    note = "Other held-out examples steered the search, and gave the frontier's figures."
    return search, replace(examples, evaluation=report, notes=[*examples.notes, note])


def judge_on(job: Job, data: Any) -> Judge:
    """`data` is the user's own for a metric function, and otherwise batches."""
    original = _remembering(partial(checked_outputs, model=throwaway(job.original.model)))
    drops: dict[Path, Drop] = {}

    def measure(candidate: Deployment) -> Drop:
        if callable(job.metric):
            models = [partial(disposable_module, each) for each in (job.original, candidate)]
            paired = compare_by_function(job.metric, models, data, _SEED, job.budget.max_drop)
            return as_drop(function_name(job.metric), paired)
        is_original = candidate.exported and candidate.exported is job.original.exported
        predictor = original if is_original else deployed_predictor(candidate)
        return measure_drop(original, predictor, data, job.metric)

    def judge(candidate: Deployment) -> Drop:
        if candidate.exported is None:
            return measure(candidate)
        if candidate.exported.file not in drops:
            drops[candidate.exported.file] = measure(candidate)
        return drops[candidate.exported.file]

    return judge


def _remembering(predict: Predictor) -> Predictor:
    """Every candidate is compared with the same outputs, so they are kept while there is room."""
    known: dict[str, list[Tensor]] = {}
    room = MEMORY_BYTES

    def outputs(call: Call) -> list[Tensor]:
        nonlocal room
        if (key := fingerprint([*trees.tensors(call), call.outline()])) in known:
            return known[key]
        found = predict(call)
        if (room := room - sum(each.nbytes for each in found)) >= 0:
            known[key] = found
        return found

    return outputs
