"""Whether a model's confidence tells unfamiliar inputs from familiar ones."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._evaluate.checks.setting import Setting
from secateurs._evaluate.figures import CheckFigures
from secateurs._evaluate.subjects import Subject


def ood(setting: Setting) -> CheckFigures:
    task = setting.classifier()

    def figures(subject: Subject) -> dict[str, Any]:
        familiar, unfamiliar = (
            scores(torch.cat([setting.logits(subject, batch.call) for batch in batches]))
            for batches in (setting.sample, setting.unfamiliar)
        )
        # A softmax has forgotten the sum that the energy is.
        has_energy = not task.probabilities[setting.subjects.index(subject)]
        return {
            f"{name}_{figure}": value
            for name in (("softmax", "energy") if has_energy else ("softmax",))
            for figure, value in separation(familiar[name], unfamiliar[name]).items()
        }

    return replace(
        setting.for_each(figures),
        examples=sum(batch.size for batch in setting.sample),
        ood_examples=sum(batch.size for batch in setting.unfamiliar),
    )


def scores(logits: Tensor) -> dict[str, np.ndarray]:
    """Higher for inputs that look familiar."""
    logits = logits.double().nan_to_num()
    return {"softmax": logits.softmax(1).amax(1).numpy(), "energy": logits.logsumexp(1).numpy()}


def separation(familiar: np.ndarray, unfamiliar: np.ndarray) -> dict[str, float]:
    """AUROC, and the share of unfamiliar inputs that pass when 95% of the familiar ones do."""
    from sklearn.metrics import roc_auc_score  # slow to import, and seldom needed

    is_familiar = np.arange(len(familiar) + len(unfamiliar)) < len(familiar)
    threshold = np.quantile(familiar, 0.05, method="lower")
    return {
        "auroc": roc_auc_score(is_familiar, np.r_[familiar, unfamiliar]),
        "accepted": (unfamiliar >= threshold).mean(),
    }
