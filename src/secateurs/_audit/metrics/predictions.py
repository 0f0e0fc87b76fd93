"""Sums over outputs that are too large to copy whole."""

import torch
from torch import Tensor

CHUNK = 2**19  # entries at once: a language model's logits are too large to copy whole


def squared_error(original: Tensor, candidate: Tensor) -> Tensor:
    """Sum the squares of the difference and of the original, where the original is finite."""
    sums = torch.zeros(2, dtype=torch.float64)
    for old, new in zip(*(t.flatten().split(CHUNK) for t in (original, candidate)), strict=True):
        old, new = old.float(), new.float()
        if not old.sum().isfinite():
            old, new = old[old.isfinite()], new[old.isfinite()]
        sums += torch.stack([(new - old).square_().sum(), old.square().sum()])
    return sums
