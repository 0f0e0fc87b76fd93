"""ONNX's operators of opset 20 as PyTorch functions. They take attributes as keywords.

A function raises `Unsupported` for a form that it does not cover, which ONNX Runtime then runs.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper
from torch import Tensor

_FAR = 2**31 - 1  # An end at or beyond it means the end of the axis.


class Unsupported(Exception):
    """This form of the operator has no PyTorch function here."""


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported


def torch_type(dtype: np.dtype) -> torch.dtype:
    require(dtype.kind in "biuf")
    return torch.from_numpy(np.empty(0, dtype)).dtype


def torch_padding(pads: Sequence[int]) -> list[int]:
    """ONNX lists all beginnings and then all ends, and torch both ends of the last axis first."""
    half = len(pads) // 2
    return [each for axis in reversed(range(half)) for each in (pads[axis], pads[axis + half])]


def same_padding(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    auto_pad: str,
) -> list[int]:
    """The sizes may be symbolic or traced. So nothing here compares or divides a negative number,
    which an export would freeze, or round towards zero."""
    totals = []
    for size, length, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True):
        reach = (length - 1) * dilation
        total = reach - (size - 1) % stride if reach and stride > 1 else reach
        totals.append((total + abs(total)) // 2 if reach < stride - 1 else total)
    less, more = [each // 2 for each in totals], [each - each // 2 for each in totals]
    return less + more if auto_pad == "SAME_UPPER" else more + less


def _pool(
    is_max: bool,
    x: Tensor,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
    dilations: list[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> Tensor:
    ones = [1] * (rank := len(kernel_shape))
    strides, dilations, pads = strides or ones, dilations or ones, pads or [0] * 2 * rank
    if auto_pad.startswith("SAME"):
        pads = same_padding(x.shape[2:], kernel_shape, strides, dilations, auto_pad)
    is_constant = all(type(pad) is int for pad in pads)
    is_narrow = is_constant and all(2 * a <= b for a, b in zip(pads, kernel_shape, strict=False))
    if not is_narrow or pads[:rank] != pads[rank:]:
        require((is_max or count_include_pad) and not ceil_mode)
        x, pads = F.pad(x, torch_padding(pads), value=-math.inf if is_max else 0), [0] * rank
    pool = getattr(F, f"{'max' if is_max else 'avg'}_pool{rank}d")
    if is_max:
        return pool(x, kernel_shape, strides, pads[:rank], dilations, bool(ceil_mode))
    require(dilations == ones)
    return pool(x, kernel_shape, strides, pads[:rank], bool(ceil_mode), bool(count_include_pad))


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not axes and noop_with_empty_axes:
        return x
    return function(x, dim=axes or [*range(x.ndim)], keepdim=bool(keepdims))


def _reshape(x: Tensor, shape: list[Any], allowzero: int = 0) -> Tensor:
    copies = [type(each) is int and each == 0 and not allowzero for each in shape]
    return x.reshape([x.shape[n] if copies[n] else each for n, each in enumerate(shape)])


def _slice(
    x: Tensor,
    starts: list[Any],
    ends: list[Any],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    index = [slice(None)] * x.ndim
    sliced_axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, sliced_axes, steps, strict=True):
        require(step > 0)
        index[axis] = slice(start, None if type(end) is int and end >= _FAR else end, step)
    return x[tuple(index)]


def _power(base: Tensor | float, exponent: Tensor | float) -> Any:
    """The result has the type of the base."""
    is_whole = not torch.as_tensor(base).is_floating_point()
    require(not (is_whole and torch.as_tensor(exponent).is_floating_point()))
    return base**exponent


def _split(
    x: Tensor, split: list[int] | None = None, axis: int = 0, num_outputs: int = 0
) -> Sequence[Tensor]:
    return x.split(split, axis) if split else x.chunk(num_outputs, axis)


def _gather(x: Tensor, index: Any, axis: int = 0) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


def _gather_nd(x: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    require(not batch_dims)
    return x[index.unbind(-1)]


def _cumulative_sum(x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0) -> Tensor:
    require(not (exclusive or reverse))
    return x.cumsum(axis).to(x.dtype)


def _unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    return reduce(Tensor.unsqueeze, sorted(each % (x.ndim + len(axes)) for each in axes), x)


def _expand(x: Tensor, shape: list[Any]) -> Tensor:
    shape = [*[1] * (x.ndim - len(shape)), *shape]
    x = x[(None,) * (len(shape) - x.ndim)]
    return x.expand([-1 if type(each) is int and each == 1 else each for each in shape])


def _pad(
    x: Tensor, pads: list[int], value: Any = None, axes: Any = None, mode: str = "constant"
) -> Tensor:
    require(axes is None and mode == "constant")
    padding = torch_padding(pads)
    while padding[-2:] == [0, 0] and len(padding) > 2:
        del padding[-2:]
    return F.pad(x, padding, value=value or 0)


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: list[float] | None = None,
    sizes: list[Any] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    **others: Any,
) -> Tensor:
    require(x.ndim == 4 and not (others.get("antialias") or others.get("axes")))
    require(scales[:2] == [1, 1] if scales else sizes and bool(sizes[1] == x.shape[1]))
    size: dict[str, Any] = {"scale_factor": scales[2:]} if scales else {"size": (sizes or [])[2:]}
    if mode == "nearest":
        require((coordinate_transformation_mode, nearest_mode) == ("asymmetric", "floor"))
        return F.interpolate(x, **size)
    corners = coordinate_transformation_mode == "align_corners"
    require(corners or coordinate_transformation_mode in ("half_pixel", "pytorch_half_pixel"))
    require(mode == "linear")
    return F.interpolate(x, mode="bilinear", align_corners=corners, **size)


def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, **flags: int
) -> Tensor:
    product = (a.T if flags.get("transA") else a) @ (b.T if flags.get("transB") else b)
    return alpha * product if c is None else alpha * product + beta * c


def _divide(a: Any, b: Any) -> Tensor:
    is_whole = not any(
        isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point()) for x in (a, b)
    )
    return torch.div(a, b, rounding_mode="trunc") if is_whole else a / b


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(6 * alpha - 1) < 1e-6 and beta == 0.5:
        return F.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


def _clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    require(low is not None or high is not None)
    return F.relu6(x) if type(low) is float and (low, high) == (0, 6) else x.clamp(low, high)


def _filled(shape: list[Any], value: Tensor | None = None) -> Tensor:
    return (
        torch.zeros(shape) if value is None else torch.full(shape, value.item(), dtype=value.dtype)
    )


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    **_: Any,
) -> Tensor:
    require(scale.ndim == x.ndim - axis % x.ndim)
    return F.layer_norm(x, scale.shape, scale, bias, epsilon)


_SAME_NAME = (
    *("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "IsNaN", "Log", "Neg", "Reciprocal", "Relu"),
    *("Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh", "MatMul", "Where"),
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME},
    **{name: getattr(F, name.lower()) for name in ("HardSwish", "Mish", "Softplus")},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Not")},
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _divide,
    "Pow": _power,
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Equal": torch.eq,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Clip": _clip,
    "Elu": F.elu,
    "Gelu": F.gelu,
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: x.clamp(min=0) + slope * x.clamp(max=0),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": lambda x, to, **_: x.to(torch_type(helper.tensor_dtype_to_np_dtype(to))),
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Gemm": _gemm,
    "Einsum": lambda *parts, equation: torch.einsum(equation, *parts),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    ),
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: F.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LayerNormalization": _layer_norm,
    "MaxPool": partial(_pool, True),
    "AveragePool": partial(_pool, False),
    "GlobalAveragePool": lambda x: x.mean([*range(2, x.ndim)], keepdim=True),
    "GlobalMaxPool": lambda x: x.amax([*range(2, x.ndim)], keepdim=True),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMin": partial(_reduce, torch.amin),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: (
        x.flatten(1) if axis == 1 and x.ndim > 1 else x.reshape(math.prod(x.shape[:axis]), -1)
    ),
    "Transpose": lambda x, perm=None: x.permute(perm or [*reversed(range(x.ndim))]),
    "Squeeze": lambda x, axes=None: (
        reduce(Tensor.squeeze, sorted((n % x.ndim for n in axes), reverse=True), x)
        if axes
        else x.squeeze()
    ),
    "Unsqueeze": _unsqueeze,
    "Expand": _expand,
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: x.gather(axis, index.long() % x.shape[axis]),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Resize": _resize,
    "Range": torch.arange,
    "CumSum": _cumulative_sum,
    "ConstantOfShape": _filled,
}
# The inputs that are settings and not data, which are passed as Python's numbers and lists.
SETTINGS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "CumSum"), (1,)),
    **dict.fromkeys((name for name in OPERATORS if name.startswith("Reduce")), (1,)),
    **dict.fromkeys(("Slice", "Pad", "Resize", "Clip"), (1, 2, 3, 4)),
    "Range": (0, 1, 2),
    "ConstantOfShape": (0,),
}
# The settings that are one number, which files also give as a vector of one.
SCALARS = {"Clip": (1, 2), "Pad": (2,), "Range": (0, 1, 2), "CumSum": (1,)}
# Where a constant scalar may be a Python number, as it would be in the model's own code.
TAKE_NUMBERS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), (0, 1)),
    "Gather": (1,),
}
