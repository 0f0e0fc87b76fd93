"""Taking a `torch.distributions` object apart into the arguments of its constructor."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributions import Distribution
from torch.distributions.utils import lazy_property

_ATTRIBUTE_OF_ARGUMENT = {"base_distribution": "base_dist"}


def arguments(distribution: Distribution) -> dict[str, Any]:
    """Return the keyword arguments that would construct this distribution again."""
    kind = type(distribution)
    names = {
        _ATTRIBUTE_OF_ARGUMENT.get(name, name): name for name in inspect.signature(kind).parameters
    }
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
    """Turn off distributions' argument checks, which branch on values and so cannot be exported."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)
