"""Gathering what `shrink` reports."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.quality import compare_outputs
from secateurs._data.calls import Call, checked_outputs
from secateurs._data.models import throwaway
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.common import counted
from secateurs._pipeline.job import Examples
from secateurs._progress import Progress
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.sessions import Session
from secateurs._runtimes.timing import Timing


def cost_figures(
    choice: Choice, original: Deployment, candidate: Deployment, timings: list[Timing]
) -> dict[str, Any]:
    def side(deployment: Deployment, sizes: np.ndarray, timing: Timing) -> dict[str, Any]:
        measured = {"size_mb": deployment.size / 1e6, "latency_ms": timing.latency_ms}
        return counted(choice.analysis, sizes, deployment.model) | measured

    target = original.target
    return {
        "original": side(original, choice.analysis.sizes, timings[0]),
        "candidate": side(candidate, choice.sizes, timings[1]),
        "speedup": timings[1].speedup,
        "speedup_interval": list(timings[1].speedup_interval),
        "target": {
            "runtime": target.runtime,
            "device": str(target.device),
            "batch_size": original.call.size,
            "threads": target.threads and int(target.threads),
            "inputs": original.call.describe(),
        },
    }


def with_quality(
    figures: dict[str, Any],
    original: Deployment,
    candidate: Deployment,
    examples: Examples,
    progress: Progress,
) -> dict[str, Any]:
    reference, deployed = throwaway(original.model), _Deployed(candidate)
    batches = progress.over(examples.evaluation, "Comparing the result with the original")
    quality = compare_outputs(lambda call: checked_outputs(call, reference), deployed, batches)
    notes = [*examples.notes, *figures["notes"]]
    if deployed.fell_back:
        notes.append(
            "model.onnx does not take every shape in these examples; those ran in PyTorch."
        )
    figures = figures | {
        "examples": quality.examples,
        "evaluated_on": examples.evaluated_on,
        "calibration_examples": examples.count,
        "churn": quality.churn,
        "output_error": quality.output_error,
        "notes": notes,
    }
    if quality.accuracies:
        figures["metric_name"] = "accuracy"
        for side, accuracy in zip(("original", "candidate"), quality.accuracies, strict=True):
            figures[side] = {"metric": accuracy, "accuracy": accuracy, **figures[side]}
    return figures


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
