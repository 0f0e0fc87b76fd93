"""A graph's arithmetic on shapes, done on Python's integers.

As tensors, shapes would be read back by Python code, which pins the channels of a recording and
freezes the axes of an export. So a shape is a list, and one of its entries a number.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor


class Sizes:
    """A vector of integers, or with `is_scalar` its only entry. They may be symbolic or traced."""

    def __init__(self, values: Any, is_scalar: bool = False) -> None:
        self.values, self.is_scalar = [*values], is_scalar

    def tensor(self) -> Tensor:
        if torch.jit.is_tracing() and self.values:
            vector = torch.stack([torch.as_tensor(each) for each in self.values])
        else:
            is_boolean = self.values and all(isinstance(each, bool) for each in self.values)
            vector = torch.tensor(self.values, dtype=torch.bool if is_boolean else torch.long)
        return vector[0] if self.is_scalar else vector


def _elementwise(function: Callable[..., Any]) -> Callable[..., Sizes]:
    def apply(*parts: Sizes, **_: Any) -> Sizes:
        length = max(len(each.values) for each in parts)
        columns = (each.values * length if len(each.values) == 1 else each.values for each in parts)
        return Sizes(map(function, *columns), all(each.is_scalar for each in parts))

    return apply


def _slice(x: Sizes, starts: Sizes, ends: Sizes, axes: Any = None, steps: Any = None) -> Sizes:
    return Sizes(x.values[starts.values[0] : ends.values[0] : steps.values[0] if steps else 1])


def _filled(shape: Sizes, value: Tensor | None = None) -> Sizes | None:
    """Exporters fill a shape with ones to compare it with -1. Anything longer is a real tensor."""
    if value is None or value.dtype != torch.long or len(shape.values) != 1:
        return None
    is_short = type(shape.values[0]) is int and shape.values[0] <= MOST_SIZES
    return Sizes([int(value)] * shape.values[0]) if is_short else None


def _divided(a: Any, b: Any) -> Any:
    return int(a / b) if type(a) is int and type(b) is int and a * b < 0 else a // b


MOST_SIZES = 16
# Each returns None where its result is not a short vector of integers.
ON_SIZES: dict[str, Callable[..., Sizes | None]] = {
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Div": _elementwise(_divided),
    "Mod": _elementwise(operator.mod),
    "Equal": _elementwise(lambda a, b: bool(a == b)),
    "Where": _elementwise(lambda condition, a, b: a if condition else b),
    "Identity": lambda x: x,
    "Cast": lambda x, to, **_: x if to == TensorProto.INT64 else None,
    "Concat": lambda *parts, axis: Sizes(each for part in parts for each in part.values),
    "Gather": lambda x, index, axis=0: Sizes((x.values[n] for n in index.values), index.is_scalar),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: Sizes(x.values, len(x.values) == 1),
    "Unsqueeze": lambda x, axes: Sizes(x.values) if x.is_scalar and len(axes.values) == 1 else None,
    "Reshape": lambda x, shape, **_: (
        Sizes(x.values, not shape.values) if len(shape.values) < 2 else None
    ),
    "ConstantOfShape": _filled,
}
