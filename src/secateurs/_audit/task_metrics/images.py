"""Peak signal-to-noise ratio, for models that return images. It is the mean over the images."""

import numpy as np
from torch import Tensor

from secateurs._audit.metrics.paired import paired_means
from secateurs._audit.task_metrics.interface import (
    BatchOutputs,
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._errors import SecateursError

# An exact image has an infinite PSNR, so there are ceilings. Rounding to 8 bits gives 58.9 dB.
_CEILING, _CEILING_WITHOUT_LABELS = 100.0, 60.0


def _read(outputs: BatchOutputs, context: TaskContext) -> list[Prediction]:
    """Each answer is the image's mean squared error, then the reference's extremes and variance."""
    (old, new), labels = outputs.main(), outputs.batch.labels
    reference = old if labels is None else labels
    if old.ndim < 2 or reference.squeeze().shape != old.squeeze().shape or old.shape != new.shape:
        raise SecateursError(
            f"metric='psnr' needs images of one shape, but the original returned {list(old.shape)}"
            f" and the candidate {list(new.shape)}, for references of {list(reference.shape)}."
        )
    pixels = reference.reshape(len(old), -1).double()
    spread = pixels.amin(1), pixels.amax(1), pixels.var(1, correction=0)

    def answers(output: Tensor) -> np.ndarray:
        error = (output.reshape(pixels.shape) - pixels).square().mean(1)
        return np.stack([each.numpy() for each in (error, *spread)], 1)

    label = None if labels is None else True
    return [Prediction(label, *each) for each in zip(answers(old), answers(new), strict=True)]


def _score(predictions: list[Prediction], context: TaskContext) -> TaskScore:
    old, lowest, highest, variance = np.array([each.original for each in predictions]).T
    new = np.array([each.candidate[0] for each in predictions])
    peak = _pixel_range(float(np.median(lowest)), float(np.median(highest)))
    is_labelled = predictions[0].label is not None
    ceiling = _CEILING if is_labelled else _CEILING_WITHOUT_LABELS
    before, after = (
        -10 * np.log10(np.maximum(error / peak**2, 10 ** (-ceiling / 10))) for error in (old, new)
    )
    notes = [f"PSNR is in dB, for pixels that span {peak:g}."]
    if not is_labelled:
        notes.append(f"An image that equals the original's counts as {ceiling:g} dB.")
    paired = paired_means(before, after)
    return TaskScore(paired, tuple(notes), at_chance=old.mean() >= variance.mean())


def _pixel_range(lowest: float, highest: float) -> float:
    """The span of the usual scale that holds the pixels: 0 to 1, -1 to 1, or 8 or 16 bits."""
    if highest > 8:
        return 255.0 if highest < 512 else 65535.0
    return 2.0 if lowest < -0.5 else 1.0


PSNR = MetricDefinition("psnr", "image_restoration", "images", _read, _score)
