"""An estimate of the drop in accuracy that varies far less than a count on labels does.

A changed prediction loses a right answer, gains one, or neither, and the label decides which. Most
changed predictions were near ties, so their labels are mostly noise. In place of its label, each
counts with the probability that the old prediction is right, less that of the new one. The
probabilities are the original's, at the temperature that fits the labels.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from scipy.special import softmax

from secateurs._audit.drop import Drop
from secateurs._audit.outputs.logits import read_logits
from secateurs._audit.outputs.measurements import look_ahead
from secateurs._audit.outputs.pairing import Pairing
from secateurs._audit.outputs.tasks import infer_task
from secateurs._data.batches import Batch
from secateurs._data.calls import Predictor

_TEMPERATURES = 2 ** np.linspace(-6, 6, 97)
_MOST_LOGITS = 2**16  # of one batch, that fit the temperature
_CONTRADICTION = 1.645  # standard errors, by which the count on labels overrules the estimate


def steadier_drop(
    counted: Drop, original: Predictor, candidate: Predictor, batches: Iterable[Batch]
) -> Drop | None:
    """Return None if the metric is not accuracy on labels, or if those show a larger drop."""
    if counted.name != "accuracy" or not math.isfinite(counted.drop):
        return None
    remaining = map(Pairing(original, candidate), batches)
    task = infer_task(first := look_ahead(remaining), original, None, counted.name)
    if not (task.has_classes and task.labelled):
        return None
    nll, lost, counts = np.zeros(len(_TEMPERATURES)), [], []
    for outputs in chain(first, remaining):
        scores = read_logits(task, outputs)
        if scores.logits[0].ndim != 3:
            return None
        nll += _nll(scores.logits[0][scores.truth >= 0], scores.truth[scores.truth >= 0])
        lost.append(_expected_losses(*scores.logits, scores.truth >= 0))
        counts.append((scores.truth >= 0).sum(1).numpy())
    by_example, predictions = np.concatenate(lost), np.concatenate(counts)
    # Every temperature counts by its likelihood, so that the error includes the doubt about it.
    weights, drops = softmax(-nll), by_example.sum(0) / predictions.sum()
    drop = float(weights @ drops)
    residuals = by_example @ weights - drop * predictions
    variance = np.square(residuals).sum() / predictions.sum() ** 2 + weights @ (drops - drop) ** 2
    if not counted.drop - _CONTRADICTION * (counted.standard_error or 0) <= drop:
        return None
    return replace(counted, drop=drop, standard_error=math.sqrt(variance), is_expected=True)


def _nll(logits: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    """Return the labels' negative log-likelihood at each temperature."""
    step = math.ceil(max(logits.numel(), 1) / _MOST_LOGITS)
    logits, labels = logits[::step].clamp(min=-1e4), labels[::step]
    losses = (
        torch.nn.functional.cross_entropy(logits / t, labels, reduction="sum")
        for t in _TEMPERATURES
    )
    return np.array([*map(float, losses)])


def _expected_losses(old: torch.Tensor, new: torch.Tensor, counts: torch.Tensor) -> np.ndarray:
    """Return the right answers that each example is expected to lose, at each temperature."""
    examples, places = ((old.argmax(2) != new.argmax(2)) & counts).nonzero(as_tuple=True)
    logits, chosen = old[examples, places], new[examples, places].argmax(1, keepdim=True)
    lost = torch.zeros(len(old), len(_TEMPERATURES))
    for number, temperature in enumerate(_TEMPERATURES):
        probabilities = (logits / temperature).softmax(1)
        gaps = probabilities.amax(1) - probabilities.gather(1, chosen)[:, 0]
        lost[:, number].index_add_(0, examples, gaps)
    return lost.double().numpy()
