"""The one figure that a verdict rests on, by a metric's name or by the user's function."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._errors import SecateursError, option, option_name, worded
from secateurs._evaluate.measurements import Measurements, gather
from secateurs._evaluate.metrics.named import METRICS, POSITIVE_F1, Metric
from secateurs._evaluate.metrics.paired import Paired
from secateurs._evaluate.pairing import Pairing
from secateurs._evaluate.tasks import TASKS

_NEED_NO_LABELS = ("agreement", "divergence", "cosine", "recall@10")
_IN_PLACE_OF = {"nll": "divergence", "accuracy": "agreement", "top5": "agreement"}


@dataclass(frozen=True)
class Drop:
    name: str
    original: float
    candidate: float
    drop: float  # positive when the candidate is worse, in the metric's own units
    standard_error: float | None
    examples: int
    at_chance: bool = False  # the original does no better than guessing, so the drop means nothing


def check_metric(metric: object) -> None:
    if not (metric is None or callable(metric) or (isinstance(metric, str) and metric in METRICS)):
        raise SecateursError(
            f"metric must be one of {', '.join(METRICS)}, or a function of a model and the data, "
            f"but got {metric!r}."
        )


def measure_drop(
    original: Predictor, candidate: Predictor, batches: Iterable[Batch], metric: str | None
) -> Drop:
    """Without labels the original's outputs stand in for them. NaN outputs make it infinite."""
    pairing = Pairing(original, candidate)
    evidence = gather(pairing, original, batches, None, metric)
    name = metric_name(evidence, metric, original_as_labels=True)
    paired = metric_for(evidence, name).compare(evidence.original, evidence.candidate)
    return as_drop(name, paired, is_broken=pairing.not_numbers[1] > 0)


def as_drop(name: str, paired: Paired, is_broken: bool = False) -> Drop:
    drop = math.inf if is_broken or math.isnan(paired.drop) else paired.drop
    return Drop(
        name, paired.original, paired.candidate, drop, paired.standard_error, paired.examples
    )


def available_metrics(evidence: Measurements) -> list[str]:
    names = [
        n for n in TASKS[evidence.task.name] if evidence.original.keys() >= {*METRICS[n].columns}
    ]
    has_few_classes = "present" in evidence.original and evidence.original["present"].shape[1] <= 5
    return [name for name in names if not (name == "top5" and has_few_classes)]


def metric_name(evidence: Measurements, asked: str | None, original_as_labels: bool) -> str:
    """`original_as_labels` lets the original's outputs take the place of missing labels."""
    task, available = evidence.task, available_metrics(evidence)
    if asked is None:
        return "agreement" if task.has_classes and not task.labelled else available[0]
    if not task.labelled and asked not in _NEED_NO_LABELS:
        if not original_as_labels:
            raise SecateursError(
                f"{option('metric', asked)} needs labels, and the data has none that are numbers. "
                + worded(
                    python="Pass (examples, labels), say where they are with unpack=",
                    command_line="Name their column with --label-column",
                )
                + f", or leave {option_name('metric')} out."
            )
        asked = _IN_PLACE_OF.get(asked, asked)
    if asked not in available:
        raise SecateursError(
            f"{option('metric', asked)} does not apply to these outputs, which were read as "
            f"{option('task', task.name)}. Choose from {', '.join(available)}, "
            "or name another task."
        )
    return asked


def metric_for(evidence: Measurements, name: str) -> Metric:
    return POSITIVE_F1 if name == "f1" and evidence.is_binary else METRICS[name]
