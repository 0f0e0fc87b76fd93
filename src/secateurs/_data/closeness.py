"""Comparing two tensors with a tolerance that suits their floating type."""

import torch
from torch import Tensor


def close(actual: Tensor, expected: Tensor, slack: float = 1) -> bool:
    """Return whether the tensors agree to half the digits of their type.

    The tolerance is relative to the largest entry, and is multiplied by `slack`.
    """
    if actual.shape != expected.shape:
        return False
    if torch.equal(actual, expected):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    tolerance = slack * torch.finfo(expected.dtype).eps ** 0.5
    scale = expected.abs().nan_to_num(0, 0).max().item()
    return torch.allclose(actual.to(expected), expected, 0, tolerance * scale, equal_nan=True)
