"""Fitting one block's weights by gradient descent, for a number of steps or of seconds."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from secateurs._clock import Clock

# Adam's rate for a tensor is this, times its root mean square, times the block's relative error.
_RATE = 0.15
# A few tokens decide a transformer's output. Least squares knows which, and a block's error does
# not, so a block without convolutions takes smaller steps away from that fit.
_DENSE_RATE = 0.05
_FEW_WEIGHTS = 2e5  # A larger block would overfit, so its rate falls by the root of its size.
_LARGEST_RATE, _SMALLEST_SCALE = 0.05, 1e-3
_LAST_RATE = 0.25  # a share. The outputs are few numbers, so their gradients are noisier.
_WARM_UP, _CHECKS = 0.05, 4
_NEGLIGIBLE = 1e-4  # a relative squared error, which bfloat16 alone can cause


def descend(
    tensors: list[Tensor],
    error: Callable[[int], Tensor],
    training: Sequence[int],
    validation: Sequence[int],
    steps: int,
    seconds: float,
    clock: Clock,
    is_last: bool,
) -> None:
    """Lower `error`, of a batch's number, and leave the weights that did best in validation."""

    def validated() -> float:
        return sum(error(batch).item() for batch in validation) / len(validation)

    end = clock.elapsed + seconds
    least, best = validated(), [each.clone() for each in tensors]
    if not _NEGLIGIBLE < least < math.inf:
        return
    rate = _RATE if any(each.ndim > 2 for each in tensors) else _DENSE_RATE
    rate = min(rate * least**0.5, _LARGEST_RATE) * (_LAST_RATE if is_last else 1)
    rate *= min(1, (_FEW_WEIGHTS / sum(each.numel() for each in tensors)) ** 0.5)
    start, checks = clock.elapsed, 1
    scales = [max(each.square().mean().sqrt().item(), _SMALLEST_SCALE) for each in tensors]
    groups = [{"params": [each.requires_grad_(True)]} for each in tensors]
    optimizer = torch.optim.Adam(groups, fused=True)
    try:
        for step, batch in enumerate(_in_epochs(training), 1):
            done = max(step / steps, (clock.elapsed - start) / max(end - start, 1e-9))
            if done >= checks / _CHECKS:
                checks += 1
                if (latest := validated()) < least:
                    least, best = latest, [each.clone() for each in tensors]
            if done >= 1:
                return
            for group, scale in zip(optimizer.param_groups, scales, strict=True):
                group["lr"] = rate * scale * min(done / _WARM_UP, 1 - done)
            with torch.enable_grad():
                error(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        for tensor, value in zip(tensors, best, strict=True):
            tensor.requires_grad_(False).copy_(value)


def _in_epochs(batches: Sequence[int]) -> Iterator[int]:
    while True:
        yield from (batches[n] for n in torch.randperm(len(batches)).tolist())
