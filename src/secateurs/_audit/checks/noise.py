"""The metric under Gaussian noise, with the same draws for both models."""

from dataclasses import replace

import torch

from secateurs._audit.checks.context import (
    CheckContext,
    Inapplicable,
    float_input,
    input_std,
    with_float_input,
)
from secateurs._audit.drop import metric_for, metric_name
from secateurs._audit.outputs.measurements import gather
from secateurs._audit.outputs.pairing import Pairing
from secateurs._data.batches import Batch
from secateurs._report.figures import CheckFigures


def noise(context: CheckContext, *, size: float | None = None) -> CheckFigures:
    """Compare the models under noise of standard deviation `size`, by default a tenth of the
    inputs'."""
    if context.task is None:
        raise Inapplicable("the outputs fit no task")
    task, (original, candidate) = context.task, context.subjects
    deviation = size or 0.1 * input_std(context.sample)

    def noisy(batch: Batch) -> Batch:
        values = float_input(batch.call)
        return replace(
            batch, call=with_float_input(batch.call, values + deviation * torch.randn_like(values))
        )

    compared = []
    for batches in (context.sample, map(noisy, context.sample)):
        measurements = gather(Pairing(original, candidate), original, batches, task, None)
        name = metric_name(measurements, None, original_as_labels=True)
        compared.append(
            metric_for(measurements, name).compare(measurements.original, measurements.candidate)
        )
    clean, disturbed = compared
    return CheckFigures(
        original={"clean": clean.original, "noisy": disturbed.original},
        candidate={"clean": clean.candidate, "noisy": disturbed.candidate},
        metric_name=name,
        drop=disturbed.drop,
        drop_interval=disturbed.interval,
        size=deviation,
        examples=disturbed.examples,
    )
