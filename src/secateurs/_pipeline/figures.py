"""Gathering what `shrink` reports."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data.calls import Call, checked_outputs
from secateurs._data.models import own_copy, throwaway
from secateurs._errors import SecateursError
from secateurs._evaluate.comparison import compare_leniently, function_figures
from secateurs._evaluate.costs import timing_figures
from secateurs._evaluate.figures import Figures, ModelFigures, merged
from secateurs._evaluate.findings import MAX_DROP, AuditOptions
from secateurs._evaluate.layers import layer_figures
from secateurs._evaluate.own_metric import MetricFunction
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.common import counted
from secateurs._pipeline.job import Examples
from secateurs._progress import Progress
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.onnxruntime.module import OnnxModule
from secateurs._runtimes.onnxruntime.sessions import Session
from secateurs._runtimes.target import torch_threads
from secateurs._runtimes.timing import Timing


def cost_figures(
    choice: Choice, original: Deployment, candidate: Deployment, timings: list[Timing]
) -> Figures:
    def side(deployment: Deployment, sizes: np.ndarray) -> ModelFigures:
        counts = counted(choice.analysis, sizes, deployment.model)
        return ModelFigures(**counts, size_mb=deployment.size / 1e6)

    counts = Figures(
        original=side(original, choice.analysis.sizes), candidate=side(candidate, choice.sizes)
    )
    return merged(counts, timing_figures(timings, original.target, original.call))


def with_quality(
    figures: Figures,
    original: Deployment,
    candidate: Deployment,
    examples: Examples,
    progress: Progress,
    *,
    metric: str | MetricFunction | None = None,
    max_drop: float | None = None,
    metric_data: Any = None,
) -> Figures:
    """The default audit of the deployed model. What cannot be judged leaves a note."""
    asked = AuditOptions(max_drop=MAX_DROP if max_drop is None else max_drop)
    if isinstance(metric, str):
        asked = replace(asked, metric=metric)
    reference, deployed = throwaway(original.model), deployed_predictor(candidate)
    batches = progress.over(examples.evaluation, "Comparing the result with the original")
    quality, _ = compare_leniently(
        lambda c: checked_outputs(c, reference), deployed, batches, asked
    )
    with torch_threads(original.target.threads):
        layers = layer_figures(original.model, candidate.model, original.call)
    origin = Figures(
        evaluated_on=examples.evaluated_on,
        calibration_examples=examples.count,
        layers=layers,
        notes=tuple(examples.notes),
    )
    parts = [origin, figures, quality]
    if deployed.fell_back:
        note = "model.onnx does not take every shape in these examples; those ran in PyTorch."
        parts.append(Figures(notes=(note,)))
    if callable(metric):
        try:
            models = [partial(disposable_module, each) for each in (original, candidate)]
            parts.append(function_figures(metric, models, metric_data, asked, max_drop))
        except SecateursError as error:
            parts.append(Figures(notes=(f"The verdict does not rest on your metric. {error}",)))
    return merged(*parts)


def disposable_module(deployment: Deployment) -> nn.Module:
    """The deployed model, for a metric function to do with as it likes."""
    if not (deployment.exported and deployment.is_quantized):
        return own_copy(deployment.model)
    with torch.no_grad():
        like = deployment.call.fresh().apply(throwaway(deployment.model))
    return OnnxModule(deployment.exported.file, deployment.target, like)


def deployed_predictor(deployment: Deployment) -> "_Deployed":
    return _Deployed(deployment)


class _Deployed:
    """The outputs of the ONNX file, where there is one and it takes the batch."""

    def __init__(self, deployment: Deployment) -> None:
        self._model = throwaway(deployment.model)
        exported = deployment.exported
        self._session = Session(exported.file, deployment.target) if exported else None
        self.fell_back = False

    def __call__(self, call: Call) -> list[Tensor]:
        if self._session and self._session.takes(call):
            return self._session.outputs(call)
        if self._session and self._session.takes(call.resized(1)):
            singles = [self._session.outputs(call.rows([row])) for row in range(call.size)]
            return [torch.cat(column) for column in zip(*singles, strict=True)]
        self.fell_back |= self._session is not None
        return call.outputs(self._model)
