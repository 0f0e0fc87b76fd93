"""Reading a model's first output as predictions."""

import torch
from torch import Tensor

CHUNK = 2**19  # entries at once: a language model's logits are too large to copy whole


def predicted_classes(output: Tensor, labels: Tensor | None) -> Tensor | None:
    """None where the output, or the labels if there are any, do not look like classes."""
    if not output.is_floating_point():
        return output
    if output.shape[1:].numel() == 1:
        if labels is None or not ((labels == 0) | (labels == 1)).all():
            return None
        is_probability = bool(((output >= 0) & (output <= 1)).all())
        return (output.flatten() > (0.5 if is_probability else 0)).long()
    if labels is not None and labels.is_floating_point():
        return None
    return output.argmax(-1 if output.ndim == 3 else 1)


def hits(classes: Tensor, labels: Tensor) -> Tensor | None:
    """Which predictions are right, leaving out negative labels. None if the two do not pair up."""
    # Labels for each token may or may not be shifted by one, and nothing here says which.
    if classes.ndim == 2 or classes.numel() != labels.numel():
        return None
    labels = labels.reshape(classes.shape)
    return (classes == labels)[labels >= 0]


def squared_error(original: Tensor, candidate: Tensor) -> Tensor:
    """The sums of squares of the difference, and of the original, over its finite entries."""
    sums = torch.zeros(2, dtype=torch.float64)
    for old, new in zip(*(t.flatten().split(CHUNK) for t in (original, candidate)), strict=True):
        old, new = old.float(), new.float()
        if not old.sum().isfinite():
            old, new = old[old.isfinite()], new[old.isfinite()]
        sums += torch.stack([(new - old).square_().sum(), old.square().sum()])
    return sums
