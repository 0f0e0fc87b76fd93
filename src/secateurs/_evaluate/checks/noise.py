"""The metric under Gaussian noise, with the same draws for both models."""

from dataclasses import replace

import torch

from secateurs._data.batches import Batch
from secateurs._evaluate.checks.setting import Inapplicable, Setting, signal, spread, with_signal
from secateurs._evaluate.drop import metric_for, metric_name
from secateurs._evaluate.figures import CheckFigures
from secateurs._evaluate.measurements import gather
from secateurs._evaluate.pairing import Pairing


def noise(setting: Setting, size: float | None = None) -> CheckFigures:
    """`size` is the noise's standard deviation. By default it is a tenth of the inputs'."""
    if setting.task is None:
        raise Inapplicable("the outputs fit no task")
    task, (original, candidate) = setting.task, setting.subjects
    deviation = size or 0.1 * spread(setting.sample)

    def noisy(batch: Batch) -> Batch:
        values = signal(batch.call)
        return replace(
            batch, call=with_signal(batch.call, values + deviation * torch.randn_like(values))
        )

    compared = []
    for batches in (setting.sample, map(noisy, setting.sample)):
        evidence = gather(Pairing(original, candidate), original, batches, task, None)
        name = metric_name(evidence, None, original_as_labels=True)
        compared.append(metric_for(evidence, name).compare(evidence.original, evidence.candidate))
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
