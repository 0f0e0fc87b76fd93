"""Estimating BatchNorm's running statistics again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from secateurs._data.calls import Call


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm layers that have running statistics and are not frozen."""
    return [
        each
        for each in model.modules()
        if isinstance(each, _BatchNorm)
        and each.track_running_stats
        and all(parameter.requires_grad for parameter in each.parameters())
    ]


def norm_buffers(model: nn.Module) -> list[Tensor]:
    return [x for norm in batch_norms(model) for x in norm.buffers() if x.is_floating_point()]


@contextmanager
def frozen_norms(model: nn.Module) -> Iterator[None]:
    training = [norm.eval() for norm in batch_norms(model) if norm.training]
    yield
    for norm in training:
        norm.train()


def reestimate(model: nn.Module, calls: Iterable[Call]) -> None:
    """Replace the running statistics by those of the calls, each weighted by its batch size.

    A call with a single example has no variance, and is left out.
    """
    norms, seen = {norm: norm.momentum for norm in batch_norms(model)}, 0
    for buffer in norm_buffers(model):
        buffer.nan_to_num_(1, 1, 1)
    for call in calls if norms else ():
        if call.size > 1:
            seen += call.size
            for norm in norms:
                norm.train().momentum = call.size / seen
            call.outputs(model)
    for norm, momentum in norms.items():
        norm.eval().momentum = momentum
