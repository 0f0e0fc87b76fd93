"""The default audit of two models, which `audit` and `shrink` share."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import nn

from secateurs._audit.findings.quality import AuditOptions, quality_figures, verdict_figures
from secateurs._audit.outputs.measurements import Measurements, measure_outputs
from secateurs._audit.outputs.pairing import Pairing
from secateurs._audit.own_metric import MetricFunction, compare_by_function, function_name
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor
from secateurs._errors import SecateursError, option, option_name, worded
from secateurs._report.figures import Figures, merged

_NEED_NO_LABELS = (None, "agreement", "divergence", "cosine", "recall@10", "output_error", "r2")


def compare_strictly(
    original: Predictor,
    candidate: Predictor,
    batches: Iterable[Batch],
    asked: AuditOptions,
    task: str | None = None,
) -> tuple[Figures, Measurements | None]:
    """Compare two models, or raise if the outputs, the labels and the metric do not fit."""
    measurements = measure_outputs(
        Pairing(original, candidate), batches, task, asked.metric, asked.seed
    )
    lacks_labels = not measurements.task.labelled and measurements.task.name != "unknown"
    if lacks_labels and asked.metric not in _NEED_NO_LABELS:
        raise SecateursError(
            f"{option('metric', asked.metric)} needs labels, and the data has none that are "
            "numbers. "
            + worded(
                python="Pass (examples, labels), say where they are with unpack=",
                command_line="Name their column with --label-column",
            )
            + f", or leave {option_name('metric')} out."
        )
    return quality_figures(measurements, asked), measurements


def compare_leniently(
    original: Predictor,
    candidate: Predictor,
    batches: Iterable[Batch],
    asked: AuditOptions,
    task: str | None = None,
) -> tuple[Figures, Measurements | None]:
    """Compare two models. If that fails, the verdict is "undecided" and a note says why."""
    pairing, remaining = Pairing(original, candidate), iter(batches)
    try:
        measurements = measure_outputs(pairing, remaining, task, asked.metric, asked.seed)
        return quality_figures(measurements, asked), measurements
    except SecateursError as error:
        note = f"The outputs could not be judged one by one. {error}"
    for batch in remaining:
        with suppress(SecateursError):
            pairing(batch)
    return Figures(
        verdict="undecided",
        examples=pairing.examples,
        output_error=pairing.output_error,
        harmed_classes=(),
        notes=(note,),
    ), None


def function_figures(
    metric: MetricFunction,
    models: Sequence[Callable[[], nn.Module]],
    data: Any,
    asked: AuditOptions,
    to_resolve: float | None = None,
    own_data: Any = None,
) -> Figures:
    """The verdict by the user's metric function. `models` make the original and the candidate."""
    paired = compare_by_function(metric, models, data, asked.seed, to_resolve, own_data)
    # Named afterwards, since a function need not have the range of a metric of the same name.
    figures = replace(
        verdict_figures("", paired, asked.max_drop), metric_name=function_name(metric)
    )
    return merged(figures, Figures(metric_is_function=True, metric_values=paired.examples))
