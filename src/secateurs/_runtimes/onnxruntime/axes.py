"""Finding the input axes whose length a model lets vary, by running it at other lengths."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._fit.precision import quick_exact_products

# The number of one of a call's tensors, and one of its dimensions.
InputDim = tuple[int, int]
# Dimensions whose lengths change together, such as the length of token ids and of their mask.
Axis = tuple[InputDim, ...]


def variable_axes(model: nn.Module, call: Call, others: Sequence[Call] = ()) -> tuple[Axis, ...]:
    """Return the axes that differ in `others`, or that the model accepts at other lengths."""
    by_lengths: dict[tuple[int, ...], list[InputDim]] = defaultdict(list)
    for number, tensor in enumerate(trees.tensors(call)):
        for dim in range(tensor.ndim):
            lengths = tuple(length(each, ((number, dim),)) for each in (call, *others))
            if min(lengths) > 0 and (max(lengths) > 1 or dim == 0):
                by_lengths[lengths].append((number, dim))

    def is_variable(axis: Axis) -> bool:
        now = length(call, axis)
        # A length of 1 proves nothing, since it broadcasts.
        tried = (n for n in (now // 2, now - 1, 2 * now, now + 2) if n > 1)
        return any(outputs_if_accepted(model, resized(call, {axis: n})) for n in tried)

    axes: list[Axis] = []
    for lengths, left in by_lengths.items():
        for axis in dict.fromkeys(_groupings(tuple(left))):
            if set(axis) <= set(left) and is_variable(axis):
                axes.append(axis)
                left = [each for each in left if each not in axis]
        if left and len(set(lengths)) > 1:
            axes.append(tuple(left))
    return tuple(sorted(axes))


def _groupings(dims: Axis) -> Iterator[Axis]:
    """Yield the ways in which dimensions of equal length may be tied, the likeliest first."""
    for position in sorted({dim for _, dim in dims}):
        yield tuple(each for each in dims if each[1] == position)
    yield from combinations(dims, 1)
    yield dims
    if len(dims) > 2:  # one of them may have that length by chance
        yield from combinations(dims, len(dims) - 1)


def is_batch(axis: Axis) -> bool:
    return any(dim == 0 for _, dim in axis)


def length(call: Call, axis: Axis) -> int:
    number, dim = axis[0]
    return trees.tensors(call)[number].shape[dim]


def resized(call: Call, lengths: Mapping[Axis, int]) -> Call:
    """Cut the axes short, or repeat each entry in place, so that sorted inputs stay sorted."""
    tensors = trees.tensors(call)
    for axis, wanted in lengths.items():
        for number, dim in axis:
            tensor = tensors[number]
            index = torch.arange(wanted, device=tensor.device)
            if wanted > tensor.shape[dim]:
                index = index * tensor.shape[dim] // wanted
            tensors[number] = tensor.index_select(dim, index)
    return trees.refilled(call, tensors)


def outputs_if_accepted(model: nn.Module, call: Call, seed: int = 0) -> list[Tensor]:
    """Return the model's outputs, or an empty list if it raises an error."""
    found = outputs_or_error(model, call, seed)
    return [] if isinstance(found, Exception) else found


def outputs_or_error(model: nn.Module, call: Call, seed: int = 0) -> list[Tensor] | Exception:
    model = throwaway(model)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.register_forward_pre_hook(_check_packed_width)
    try:
        with seeded(seed), quick_exact_products(model):
            return call.outputs(model)
    except Exception as error:
        return error.with_traceback(None)  # which would keep the activations alive


def _check_packed_width(layer: nn.RNNBase, args: tuple[Any, ...]) -> None:
    """Reject a packed input of the wrong width, which torch's LSTM would run without a check."""
    if args and isinstance(args[0], PackedSequence):
        layer.check_input(args[0].data, args[0].batch_sizes)
