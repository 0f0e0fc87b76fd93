"""Exporting the grouped matrix products of mixtures of experts, which ONNX has no operator for.

Each expert becomes one `MatMul` on the rows that were routed to it, so it can be quantized like
any linear layer.
"""

from itertools import pairwise
from typing import Any

import onnx
import torch
from onnxscript import opset18
from torch import Tensor
from torch.overrides import TorchFunctionMode


# torch's own operator can be captured only in bfloat16.
@torch.library.custom_op("secateurs::grouped_matmul", mutates_args=())
def _grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply each run of rows by its own matrix. `ends` holds where each run stops."""
    runs = zip(pairwise([0, *ends.tolist()]), weights, strict=True)
    return torch.cat([rows[start:end] @ weight for (start, end), weight in runs])


@_grouped_matmul.register_fake
def _output_like(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


def _in_onnx(rows: Any, weights: Any, ends: Any) -> Any:
    op: Any = opset18
    ends = op.Cast(ends, to=onnx.TensorProto.INT64)
    start = first_axis = op.Constant(value_ints=[0])
    products = []
    for group in range(weights.shape[0]):
        end = op.Gather(ends, op.Constant(value_ints=[group]))
        weight = op.Gather(weights, op.Constant(value_int=group))
        products.append(op.MatMul(op.Slice(rows, start, end, first_axis), weight))
        start = end
    return op.Concat(*products, axis=0)


TRANSLATIONS: dict[Any, Any] = {torch.ops.secateurs.grouped_matmul.default: _in_onnx}


class GroupedMatmulCapture(TorchFunctionMode):
    """Swaps `torch._grouped_mm`, and other libraries' fallbacks for it, for the operator above."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "grouped_mm" in getattr(func, "__name__", ""):
            given = [each for each in (*args, *kwargs.values()) if each is not None]
            if [getattr(each, "ndim", None) for each in given] == [2, 3, 1]:
                return _grouped_matmul(*given)
        return func(*args, **kwargs)
