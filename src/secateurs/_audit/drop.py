"""Choosing the metric that judges a candidate, and measuring how much worse it has become."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from secateurs._audit.findings.chance import chance_warning
from secateurs._audit.findings.subgroups import Subgroups, subgroup_figures
from secateurs._audit.metrics.named import METRICS
from secateurs._audit.metrics.paired import Paired
from secateurs._audit.outputs.measurements import (
    Measurements,
    UndefinedMetricError,
    measure_outputs,
)
from secateurs._audit.outputs.pairing import Pairing
from secateurs._audit.outputs.tasks import TASKS
from secateurs._audit.task_metrics import TASK_METRICS
from secateurs._audit.task_metrics.choice import TaskScoring
from secateurs._audit.task_metrics.recorder import TaskRecorder
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._errors import SecateursError, option
from secateurs._report.worst_group import worst_group

_UNLABELLED_FORM = {"nll": "divergence", "accuracy": "agreement", "top5": "agreement"}


@dataclass(frozen=True)
class Drop:
    """How much worse a candidate is than the original, in one metric."""

    name: str
    original: float
    candidate: float
    drop: float  # positive when the candidate is worse, in the metric's own units
    standard_error: float | None
    examples: int
    at_chance: bool = False  # the original does no better than guessing, so the drop means nothing
    is_expected: bool = False  # estimated from probabilities, and not counted on labels
    worst_group: float = -math.inf  # the largest drop of any group, if there are groups


def check_metric(metric: object) -> None:
    """Raise unless `metric` is None, the name of a metric or a function."""
    names = [*METRICS, *TASK_METRICS]
    if not (metric is None or callable(metric) or (isinstance(metric, str) and metric in names)):
        raise SecateursError(
            f"metric must be one of {', '.join(names)}, or a function of a model and the data, "
            f"but got {metric!r}."
        )


def measure_drop(
    original: Predictor,
    candidate: Predictor,
    batches: Iterable[Batch],
    metric: str | TaskScoring | None,
    subgroups: Subgroups | None = None,
) -> Drop:
    """Measure the drop on these batches, or raise if the labels or the metric do not fit.

    Without labels the original's outputs count as right. The drop is infinite if the candidate
    returns NaN or has destroyed an output.
    """
    if isinstance(metric, TaskScoring):
        recorder = TaskRecorder(metric, original, candidate)
        is_ruled_out, score = recorder.rules_out(batches), recorder.score()
        is_broken = is_ruled_out or bool(score.unseen_harm)
        return as_drop(metric.definition.name, score.paired, is_broken, score.at_chance)
    measurements = measure_outputs(Pairing(original, candidate), batches, metric=metric)
    name = metric_name(measurements, metric)
    paired = measurements.compare(name)
    if not math.isfinite(paired.original):
        raise UndefinedMetricError(
            f"{option('metric', name)} is undefined for the original model on these "
            f"{paired.examples:,} examples, as R² is when all the labels are equal. Check the "
            "labels, pass more examples, or choose another metric."
        )
    at_chance = chance_warning(measurements, name) is not None
    drop = as_drop(name, paired, bool(measurements.broken_outputs), at_chance)
    worst = subgroups and worst_group(subgroup_figures(measurements, subgroups, name, True))
    return replace(drop, worst_group=worst[1]) if worst else drop


def as_drop(name: str, paired: Paired, is_broken: bool = False, at_chance: bool = False) -> Drop:
    """A paired comparison as a `Drop`, which is infinite if it is NaN or the model is broken."""
    drop = math.inf if is_broken or math.isnan(paired.drop) else paired.drop
    error = paired.standard_error
    return Drop(name, paired.original, paired.candidate, drop, error, paired.examples, at_chance)


def available_metrics(measurements: Measurements) -> list[str]:
    """The names of the task's metrics that these measurements allow."""
    columns = measurements.original
    names = [n for n in TASKS[measurements.task.name] if columns.keys() >= {*METRICS[n].columns}]
    has_few_classes = "present" in columns and columns["present"].shape[1] <= 5
    return [name for name in names if not (name == "top5" and has_few_classes)]


def metric_name(measurements: Measurements, asked: str | None = None) -> str:
    """The metric to judge by: the one asked for, or else the task's default.

    The original's outputs take the place of missing labels.
    """
    task, available = measurements.task, available_metrics(measurements)
    if asked is None:
        return "agreement" if task.has_classes and not task.labelled else available[0]
    if not task.labelled and task.name != "unknown":
        asked = _UNLABELLED_FORM.get(asked, asked)
    if asked not in available:
        raise SecateursError(
            f"{option('metric', asked)} does not apply to these outputs, which were read as "
            f"{option('task', task.name)}. Choose from {', '.join(available)}, "
            "or name another task."
        )
    return asked
