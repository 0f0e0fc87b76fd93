"""The one measure of how far a model's outputs have moved, in which all losses are given.

It is the squared error, relative to each output's own size. A language model's logits are mostly
a level and a long tail that the softmax ignores, so for them it is twice the KL divergence.
"""

import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.calls import Call

_LEAST_VOCABULARY = 4097  # above the widths of hidden states


def random_direction(output: Tensor, call: Call) -> Tensor:
    """Its squared product with a small change is, on average, the examples' summed distance."""
    finite = output.isfinite()
    if _predicts_tokens(output, call):
        chances = output.float().softmax(-1)
        sums = chances.cumsum(-1)
        drawn = torch.searchsorted(sums, torch.rand_like(sums[..., :1]) * sums[..., -1:])
        direction = chances.scatter_(-1, drawn, chances.gather(-1, drawn) - 1)
        scale = (output[..., 0].numel() / call.size) ** 0.5
    else:
        values = output.float().where(finite, 0)
        direction = torch.randn_like(values) * finite
        size = max(values.square().mean().sqrt().item(), 1e-12)
        scale = size * (values.numel() / call.size) ** 0.5
    return without_padding(direction, call).div_(scale).to(output.dtype)


def distance(before: list[Tensor], after: list[Tensor], call: Call) -> float:
    """Summed over the examples. Outputs that have changed in shape cannot be paired."""
    total = 0.0
    for old, new in zip(before, after, strict=False):
        if not old.is_floating_point() or old.shape != new.shape or not old.numel():
            continue
        old, new = old.float().cpu(), new.float().cpu()
        if _predicts_tokens(old, call):
            old, new = old.log_softmax(-1), new.log_softmax(-1)
            gaps = 2 * (old.exp() * (old - new)).nan_to_num(0).sum(-1, keepdim=True)
        else:
            finite = old.isfinite()
            gaps = (new - old).where(finite, 0).square()
            gaps /= old.where(finite, 0).square().mean().clamp_min(1e-24)
        total += without_padding(gaps, call).mean().nan_to_num(torch.inf).item() * call.size
    return total


def _predicts_tokens(output: Tensor, call: Call) -> bool:
    ids = [each for each in trees.tensors(call) if each.shape == output.shape[:-1]]
    return (
        output.ndim == 3
        and output.shape[2] >= _LEAST_VOCABULARY
        and any(not each.is_floating_point() and each.max() < output.shape[2] for each in ids)
    )


def without_padding(values: Tensor, call: Call) -> Tensor:
    mask = call.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or values.ndim <= mask.ndim:
        return values
    if values.shape[: mask.ndim] != mask.shape:
        return values
    return values * (mask != 0).to(values.device).view(
        *mask.shape, *[1] * (values.ndim - mask.ndim)
    )
