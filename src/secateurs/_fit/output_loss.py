"""The loss: how far a model's outputs are from the original's. The search minimizes it.

It is the squared error, relative to each output's mean square. For a language model it is twice the
KL divergence, since its logits are dominated by an offset and by rare tokens that softmax ignores.
"""

import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.padding import without_padding

_LEAST_VOCABULARY = 4097  # above the widths of hidden states
_LEAST_VALUES = 16  # that a channel needs for its scale to be estimated
_LEAST_CLASSES, _MOST_GAIN = 50, 2  # for `aligned`. Fewer outputs may be a regression's.
_SCALE_GAP = 100  # the ratio of mean squares from which two runs of channels are scaled apart


def random_direction(output: Tensor, call: Call) -> Tensor:
    """Draw a vector to backpropagate from the output, for estimating sensitivities.

    The square of its dot product with a small change of the output is, in expectation, that
    change's loss, summed over the examples.
    """
    finite = output.isfinite()
    if _predicts_tokens(output, call):
        probs = output.float().softmax(-1)
        cumulative = probs.cumsum(-1)
        drawn = torch.searchsorted(
            cumulative, torch.rand_like(cumulative[..., :1]) * cumulative[..., -1:]
        )
        direction = probs.scatter_(-1, drawn, probs.gather(-1, drawn) - 1)
        scale: Tensor | float = (output[..., 0].numel() / call.size) ** 0.5
    else:
        values = output.float().where(finite, 0)
        direction = torch.randn_like(values) * finite
        scale = (mean_squares(values) * (values.numel() / call.size)).sqrt()
    return without_padding(direction, call).div_(scale).to(output.dtype)


def output_loss(before: list[Tensor], after: list[Tensor], call: Call) -> float:
    """Return the loss summed over the examples, skipping outputs whose shape has changed."""
    total = 0.0
    for old, new in zip(before, after, strict=False):
        if not old.is_floating_point() or old.shape != new.shape or not old.numel():
            continue
        old, new = old.float().cpu(), new.float().cpu()
        if _predicts_tokens(old, call):
            old, new = old.log_softmax(-1), new.log_softmax(-1)
            errors = 2 * (old.exp() * (old - new)).nan_to_num(0).sum(-1, keepdim=True)
        else:
            finite = old.isfinite()
            errors = (new - old).where(finite, 0).square()
            errors /= mean_squares(old.where(finite, 0))
        total += without_padding(errors, call).mean().nan_to_num(torch.inf).item() * call.size
    return total


def aligned(old: Tensor, new: Tensor) -> Tensor:
    """Shift and scale each row of logits or each embedding towards the original's.

    That changes no predicted class. After a resize, it can remove nine tenths of the squared
    error, which would make a resize look far worse than a cut that changes as many predictions.
    """
    if not (is_wide(old) and old.shape == new.shape and old.isfinite().all()):
        return new
    old, new = old.float().cpu(), new.float().cpu()
    mean, spread = old.mean(1, keepdim=True), new - new.mean(1, keepdim=True)
    # By the norms, since the least-squares gain would also hide a share of any other error.
    gain = (old - mean).norm(dim=1, keepdim=True) / spread.norm(dim=1, keepdim=True).clamp_min(
        1e-30
    )
    return mean + gain.clamp(1 / _MOST_GAIN, _MOST_GAIN) * spread


def weighted_by_class(old: Tensor, new: Tensor) -> Tensor:
    """Like `aligned`, but each logit's error counts by the original's probability of that class.

    A repair minimizes the squared error, of which the few likely classes are a tiny part. So at
    the same error, a pruned ConvNeXt has lost ten times the accuracy of a resized one.
    """
    if (near := aligned(old, new)) is new:
        return new
    old = old.float().cpu()
    return old + (old.softmax(1) * old.shape[1]).sqrt() * (near - old)


def is_wide(output: Tensor) -> bool:
    """Whether each example has a row of many logits, or an embedding."""
    return output.ndim == 2 and output.shape[1] >= _LEAST_CLASSES and output.is_floating_point()


def spread_share(output: Tensor) -> float:
    """Some models' logits all lie near -7, which makes every relative error look small."""
    if not is_wide(output):
        return 1.0
    values = output.float().nan_to_num(0, 0, 0)
    return float(values.var(1).mean() / values.square().mean().clamp_min(1e-24))


def mean_squares(output: Tensor) -> Tensor:
    """Return the scale by which an output's squared errors are divided.

    A detector joins boxes in pixels and scores in one tensor. So if two runs of channels differ
    widely in size, each gets a scale of its own, and both count equally.
    """
    squares = output.square()
    for dim in dict.fromkeys((1, output.ndim - 1)) if output.ndim > 1 else ():
        if not 1 < (width := output.shape[dim]) <= output.numel() / _LEAST_VALUES:
            continue
        means = squares.mean([each for each in range(output.ndim) if each != dim])
        parts = means.tensor_split([int(means.clamp_min(1e-6).log().diff().abs().argmax()) + 1])
        small, large = sorted(parts, key=lambda part: part.mean().item())
        if small.mean() > 1e-8 and large.min() > max(1, _SCALE_GAP * small.max().item()):
            scales = torch.cat([(2 * part.sum() / width).expand(len(part)) for part in parts])
            return scales.view(width, *[1] * (output.ndim - 1 - dim))
    return squares.mean().clamp_min(1e-24)


def _predicts_tokens(output: Tensor, call: Call) -> bool:
    ids = [each for each in trees.tensors(call) if each.shape == output.shape[:-1]]
    return (
        output.ndim == 3
        and output.shape[2] >= _LEAST_VOCABULARY
        and any(not each.is_floating_point() and each.max() < output.shape[2] for each in ids)
    )
