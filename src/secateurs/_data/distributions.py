"""A `torch.distributions` object as the arguments that made it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributions import Distribution
from torch.distributions.utils import lazy_property

_KEPT_AS = {"base_distribution": "base_dist"}


def arguments(distribution: Distribution) -> dict[str, Any]:
    kind = type(distribution)
    names = {_KEPT_AS.get(name, name): name for name in inspect.signature(kind).parameters}
    lazy = {name for name in names if isinstance(getattr(kind, name, None), lazy_property)}
    # Of alternatives such as `probs` and `logits`, the one that was given is the first to be set.
    lazy.discard(next((name for name in vars(distribution) if name in lazy), ""))
    return {
        argument: getattr(distribution, name)
        for name, argument in names.items()
        if name not in lazy and hasattr(distribution, name)
    }


@contextmanager
def unvalidated() -> Iterator[None]:
    """Checking the arguments branches on their values, which no exporter can follow."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)
