"""When two results count as the same."""

import torch
from torch import Tensor


def close(actual: Tensor, expected: Tensor, slack: float = 1) -> bool:
    """Equal to half the digits of the type, relative to the largest entry."""
    if actual.shape != expected.shape:
        return False
    if torch.equal(actual, expected):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    tolerance = slack * torch.finfo(expected.dtype).eps ** 0.5
    scale = expected.abs().nan_to_num(0, 0).max().item()
    return torch.allclose(actual.to(expected), expected, 0, tolerance * scale, equal_nan=True)
