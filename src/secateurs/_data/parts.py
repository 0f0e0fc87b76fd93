"""Dividing a call into calls of fewer examples, and joining their outputs again."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from secateurs._data import trees
from secateurs._data.calls import Call, Outputs
from secateurs._data.closeness import close
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway

# From each part's outputs and the number of examples, to the outputs of the whole call.
Join = Callable[[list[list[Tensor]], int], list[Tensor]]


def in_parts(call: Call, size: int, order: np.ndarray | None = None) -> list[Call]:
    """Return calls of `size` examples. The last is filled up with the first examples."""
    rows = np.resize(
        np.arange(call.size) if order is None else order, (-(-call.size // size), size)
    )
    return [*map(call.rows, rows.tolist())]


def join_for(model: nn.Module, call: Call) -> Join | None:
    """Find how the outputs follow the examples, by running the model on one more."""
    one, more = (call.resized(n).outputs(model) for n in (call.size, call.size + 1))
    if not (each := len(more) - len(one)):
        axes = [axis for axis in map(_batch_axis, one, more) if axis is not None]
        return partial(_concatenated, axes) if len(axes) == len(one) else None
    assert isinstance(one, Outputs) and isinstance(more, Outputs)
    is_list = len(one) == call.size * each and more.names[: len(one)] == one.names
    return partial(_chained, each) if is_list else None


def is_list_of_examples(model: nn.Module, call: Call) -> bool:
    """Whether the model takes a list, and one item's outputs do not depend on another item."""
    model, call = throwaway(model), replace(call, is_list=True)
    if not call.listed:
        return False
    with suppress(Exception):  # The model may refuse a list of another length in any way.
        alone, twice = call.rows([0]), call.rows([0, 0])
        own, count = trees.tensors(alone), len(alone.outputs(model))

        def of_the_second(pair: Call) -> list[Tensor]:
            with seeded(0):
                outputs = pair.outputs(model)
            return outputs[count:] or [each[1] for each in outputs]

        mirrored = trees.refilled(twice, [*(each.flip(-1) for each in own), *own])
        is_independent = all(map(close, of_the_second(twice), of_the_second(mirrored)))
        return is_independent and join_for(model, alone) is not None
    return False


def _batch_axis(output: Tensor, with_one_more: Tensor) -> int | None:
    growth = [new - old for old, new in zip(output.shape, with_one_more.shape, strict=False)]
    return growth.index(1) if sorted(growth) == [*[0] * (len(growth) - 1), 1] else None


def _concatenated(axes: list[int], parts: list[list[Tensor]], count: int) -> list[Tensor]:
    columns = zip(zip(*parts, strict=True), axes, strict=True)
    return [torch.cat(column, axis).narrow(axis, 0, count) for column, axis in columns]


def _chained(each: int, parts: list[list[Tensor]], count: int) -> list[Tensor]:
    return [tensor for part in parts for tensor in part][: each * count]
