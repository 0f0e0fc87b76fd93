"""Out-of-distribution detection by the softmax and energy scores."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.checks.context import CheckContext
from secateurs._audit.subjects import Subject
from secateurs._report.figures import CheckFigures


def ood(context: CheckContext) -> CheckFigures:
    task = context.classifier()

    def figures(subject: Subject) -> dict[str, Any]:
        inside, outside = (
            scores(torch.cat([context.logits(subject, batch.call) for batch in batches]))
            for batches in (context.sample, context.ood_sample)
        )
        # The energy needs logits: probabilities have been normalised.
        has_energy = not task.probabilities[context.subjects.index(subject)]
        return {
            f"{name}_{figure}": value
            for name in (("softmax", "energy") if has_energy else ("softmax",))
            for figure, value in separation(inside[name], outside[name]).items()
        }

    return replace(
        context.for_each(figures),
        examples=sum(batch.size for batch in context.sample),
        ood_examples=sum(batch.size for batch in context.ood_sample),
    )


def scores(logits: Tensor) -> dict[str, np.ndarray]:
    """Return the softmax and energy scores, which are higher for in-distribution inputs."""
    logits = logits.double().nan_to_num()
    return {"softmax": logits.softmax(1).amax(1).numpy(), "energy": logits.logsumexp(1).numpy()}


def separation(inside: np.ndarray, outside: np.ndarray) -> dict[str, float]:
    """Return the AUROC, and the false positive rate at a true positive rate of 95%."""
    from sklearn.metrics import roc_auc_score  # slow to import, and seldom needed

    is_inside = np.arange(len(inside) + len(outside)) < len(inside)
    threshold = np.quantile(inside, 0.05, method="lower")
    return {
        "auroc": roc_auc_score(is_inside, np.r_[inside, outside]),
        "accepted": (outside >= threshold).mean(),
    }
