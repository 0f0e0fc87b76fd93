"""The one figure that a verdict rests on, by a metric's name or by the user's function."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from secateurs._audit.answers import Pairing
from secateurs._audit.evidence import Evidence, gather
from secateurs._audit.quality import Predictor
from secateurs._audit.tasks import TASKS
from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.isolation import isolated
from secateurs._errors import SecateursError, summarise
from secateurs._metrics.named import METRICS, POSITIVE_F1, Metric
from secateurs._metrics.paired import Paired, paired_outcomes, paired_sums

MetricFunction = Callable[[nn.Module, Any], Any]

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
    name = metric_name(evidence, metric, stand_in=True)
    paired = metric_for(evidence, name).compare(evidence.original, evidence.candidate)
    return _as_drop(name, paired, is_broken=pairing.not_numbers[1] > 0)


def drop_by_function(
    metric: MetricFunction, original: nn.Module, candidate: nn.Module, data: Any
) -> Drop:
    return _as_drop(function_name(metric), compare_by_function(metric, original, candidate, data))


def _as_drop(name: str, paired: Paired, is_broken: bool = False) -> Drop:
    drop = math.inf if is_broken or math.isnan(paired.drop) else paired.drop
    return Drop(
        name, paired.original, paired.candidate, drop, paired.standard_error, paired.examples
    )


def available_metrics(evidence: Evidence) -> list[str]:
    names = [
        n for n in TASKS[evidence.task.name] if evidence.original.keys() >= {*METRICS[n].columns}
    ]
    has_few_classes = "present" in evidence.original and evidence.original["present"].shape[1] <= 5
    return [name for name in names if not (name == "top5" and has_few_classes)]


def metric_name(evidence: Evidence, asked: str | None, stand_in: bool) -> str:
    """`stand_in` lets the original's outputs take the place of missing labels."""
    task, available = evidence.task, available_metrics(evidence)
    if asked is None:
        return "agreement" if task.has_classes and not task.labelled else available[0]
    if not task.labelled and asked not in _NEED_NO_LABELS:
        if not stand_in:
            raise SecateursError(
                f"metric='{asked}' needs labels, and the data has none that are numbers. Pass "
                "(examples, labels), say where they are with unpack=, or leave metric out."
            )
        asked = _IN_PLACE_OF.get(asked, asked)
    if asked not in available:
        raise SecateursError(
            f"metric='{asked}' does not apply to these outputs, which were read as "
            f"task='{task.name}'. Choose from {', '.join(available)}, or name another task."
        )
    return asked


def metric_for(evidence: Evidence, name: str) -> Metric:
    return POSITIVE_F1 if name == "f1" and evidence.is_binary else METRICS[name]


def function_name(metric: MetricFunction) -> str:
    name = getattr(metric, "__name__", "metric")
    return name if name.isidentifier() else "metric"


def compare_by_function(
    metric: MetricFunction, original: nn.Module, candidate: nn.Module, data: Any, seed: int = 0
) -> Paired:
    before, after = (_called(metric, model, data, seed) for model in (original, candidate))
    if not np.isfinite(before).all():
        raise SecateursError("The metric function returned NaN or infinity for the original.")
    if len(before) != len(after):
        raise SecateursError(
            f"The metric function returned {len(before)} numbers for the original and "
            f"{len(after)} for the candidate, so they cannot be paired."
        )
    if len(before) == 1:
        # Rounded, or 0.95 - 0.94 would be more than 0.01.
        drop = float(f"{before[0] - after[0]:.12g}")
        return Paired(before[0].item(), after[0].item(), drop, 1, bounds=(drop, drop))
    if np.isin([before, after], (0, 1)).all():
        return paired_outcomes(before, after)
    ones = np.ones(len(before))
    return paired_sums(np.divide, [before, ones], [after, ones])


def _called(metric: MetricFunction, model: nn.Module, data: Any, seed: int) -> np.ndarray:
    """With the same random draws for each model, so that shuffles and episodes pair up."""
    try:
        with isolated(seed):
            given = metric(model, data)
    except Exception as error:
        raise SecateursError(
            f"The metric function failed with {summarise(error)}\n"
            "It is called as metric(model, data)."
        ) from error
    try:
        values = np.asarray(trees.mapped(torch.Tensor.tolist, given)).squeeze()
    except ValueError:
        values = np.empty(0)
    if values.dtype.kind not in "biuf" or values.ndim > 1 or not values.size:
        raise SecateursError(
            "The metric function must return one number, or one for each example, but returned "
            f"a {type(given).__name__} that is neither."
        )
    return np.atleast_1d(values).astype(float)
