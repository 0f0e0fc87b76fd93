"""The default audit of two models, which `audit` and `shrink` share."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from secateurs._audit.answers import Pairing
from secateurs._audit.evidence import Evidence, gather
from secateurs._audit.findings import Figures, Questions, findings, verdict_figures
from secateurs._audit.own_metric import MetricFunction, compare_by_function, function_name
from secateurs._audit.quality import Predictor
from secateurs._data.batches import Batch
from secateurs._errors import SecateursError


def compare_leniently(
    original: Predictor,
    candidate: Predictor,
    batches: Iterable[Batch],
    asked: Questions,
    task: str | None = None,
) -> tuple[Figures, Evidence | None]:
    """Outputs or labels that fit no task cost their figures, and leave a note."""
    pairing, remaining = Pairing(original, candidate), iter(batches)
    try:
        evidence = gather(pairing, original, remaining, task, asked.metric, asked.seed)
        return findings(evidence, pairing, asked, stand_in=True), evidence
    except SecateursError as error:
        note = f"The outputs could not be judged one by one. {error}"
    for batch in remaining:
        with suppress(SecateursError):
            pairing(batch)
    figures = {"examples": pairing.examples, "output_error": pairing.output_error}
    return figures | {"harmed_classes": [], "verdict": "undecided", "notes": [note]}, None


def function_figures(
    metric: MetricFunction,
    models: Sequence[Callable[[], nn.Module]],
    data: Any,
    asked: Questions,
    to_resolve: float | None = None,
) -> Figures:
    paired = compare_by_function(metric, models, data, asked.seed, to_resolve)
    figures = verdict_figures(function_name(metric), paired, asked.max_drop)
    return figures | {"metric_is_function": True, "metric_values": paired.examples}
