"""Which axes of its inputs a model accepts at other lengths, found by trying them."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway

# One axis of several of a call's tensors, which change together: the axis, and those tensors.
Axis = tuple[int, tuple[int, ...]]


def free_axes(model: nn.Module, call: Call) -> list[Axis]:
    tensors = trees.tensors(call)
    alike: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        for dim, length in enumerate(tensor.shape):
            if length > 1 or (dim == 0 and length == 1):
                alike[dim, length].append(number)

    def is_free(axis: Axis) -> bool:
        return any(outputs_if_accepted(model, each) for each in variants(call, [axis]))

    free = []
    for (dim, _), numbers in sorted(alike.items()):
        if is_free(together := (dim, tuple(numbers))):
            free.append(together)
        elif len(numbers) > 1:
            free += filter(is_free, [(dim, (number,)) for number in numbers])
    return free


def variants(call: Call, axes: list[Axis]) -> Iterator[Call]:
    """The call at other lengths: one that keeps factors of two, and one that does not."""
    for resize in (lambda n: n // 2 if n > 2 else 2 * n, lambda n: n - 1 if n > 1 else 3):
        yield resized(call, {axis: resize(length(call, axis)) for axis in axes})


def length(call: Call, axis: Axis) -> int:
    return trees.tensors(call)[axis[1][0]].shape[axis[0]]


def resized(call: Call, lengths: dict[Axis, int]) -> Call:
    tensors = trees.tensors(call)
    for (dim, numbers), wanted in lengths.items():
        for number in numbers:
            index = torch.arange(wanted) % tensors[number].shape[dim]
            tensors[number] = tensors[number].index_select(dim, index)
    return trees.refilled(call, tensors)


def outputs_if_accepted(model: nn.Module, call: Call, seed: int = 0) -> list[Tensor]:
    try:
        with seeded(seed):
            return call.outputs(throwaway(model))
    except Exception:
        return []
