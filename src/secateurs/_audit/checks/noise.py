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
from secateurs._audit.drop import metric_name
from secateurs._audit.outputs.measurements import measure_outputs
from secateurs._audit.outputs.pairing import Pairing
from secateurs._data.batches import Batch
from secateurs._report.figures import CheckFigures


def noise(context: CheckContext, *, size: float | None = None) -> CheckFigures:
    """Compare the models under noise of standard deviation `size`, by default a tenth of the
    inputs'."""
    if context.task is None:
        raise Inapplicable("the outputs fit no task")
    deviation = size or 0.1 * input_std(context.sample)

    def noisy(batch: Batch) -> Batch:
        values = float_input(batch.call)
        return replace(
            batch, call=with_float_input(batch.call, values + deviation * torch.randn_like(values))
        )

    without_noise = measure_outputs(Pairing(*context.subjects), context.sample, context.task)
    with_noise = measure_outputs(
        Pairing(*context.subjects), map(noisy, context.sample), context.task
    )
    name = metric_name(without_noise)
    clean, disturbed = without_noise.compare(name), with_noise.compare(name)
    return CheckFigures(
        original={"clean": clean.original, "noisy": disturbed.original},
        candidate={"clean": clean.candidate, "noisy": disturbed.candidate},
        metric_name=name,
        drop=disturbed.drop,
        drop_interval=disturbed.interval,
        size=deviation,
        examples=disturbed.examples,
    )
