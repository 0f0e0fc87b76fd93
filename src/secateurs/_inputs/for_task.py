"""Preparing and dividing the data of `shrink` for a task metric such as mAP, WER or MRR."""

from dataclasses import replace
from functools import partial
from typing import Any

from secateurs._audit.task_metrics.recorder import TaskRecorder
from secateurs._data.batches import Reader
from secateurs._data.calls import checked_outputs
from secateurs._data.models import throwaway
from secateurs._data.sources import Source
from secateurs._errors import SecateursError, option_name
from secateurs._inputs.held_out_groups import hold_out_groups
from secateurs._inputs.task_data import read_task_data
from secateurs._inputs.user_data import UserData


def prepare_for_task(
    given: UserData, read: Reader, metric: Any, queries: Any, tokenizer: Any
) -> tuple[UserData, Reader]:
    """Tokenize texts, turn transcripts and boxes into tensors, and choose the task's metric."""
    if queries is not None and callable(metric):
        raise SecateursError("Queries are for 'mrr' and 'ndcg@10', but the metric is a function.")
    task = read_task_data(read, given.calibration, given.evaluation, metric, queries, tokenizer)
    given = UserData(task.data, task.eval_data, scoring=task.scoring)
    return given, replace(read, unpack=task.unpack)


def hold_out_for_task(
    given: UserData, source: Source, evaluation: Source | None, read: Reader, most: int, seed: int
) -> tuple[UserData, Source, Source | None]:
    """Check that the metric can read the model's outputs, and hold out whole queries or pairs."""
    if (scoring := given.scoring) is None:
        return given, source, evaluation
    if scoring.decides:
        run = partial(checked_outputs, model=throwaway(read.model))
        recorder = TaskRecorder(scoring, run, run)
        list(recorder.passing([(evaluation or source).example]))
        recorder.require_readable()
    if evaluation is not None and evaluation.count is not None:
        scoring.require_queries_for(evaluation.count)
    if evaluation is not None or not scoring.has_groups:
        return given, source, evaluation
    note = (
        f"Without {option_name('eval_data')}, whole {scoring.definition.unit} were set aside from "
        "data, and chose nothing."
    )
    given = replace(
        given, scoring=replace(scoring, on_a_part=True), origin="held_out", notes=(note,)
    )
    return given, *hold_out_groups(source, scoring, most, seed)
