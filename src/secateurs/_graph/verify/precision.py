"""Full float32 arithmetic on a GPU while results are compared."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turn TF32 off for a while. Its rounding is as large as the checks' whole tolerance."""
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    in_use = kernels if torch.cuda.is_initialized() else []
    changed = [each for each in in_use if each.fp32_precision == "tf32"]
    try:
        for each in changed:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each in changed:
            each.fp32_precision = "tf32"
