"""Exporting attention so that a query whose keys are all hidden gets zeros, as in PyTorch.

The exporter's own translation gives it the mean of all the values, or NaN. That happens in a row
that is all padding, and at the left padding of a causal model.
"""

from typing import Any

import onnx_ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

_SWAP_HEADS = [0, 2, 1, 3]
_ATTENTION_OPSET = 23  # from which ONNX has an operator of its own
_NOT_OF_A_MASK = {"Shape", "Size", "MatMul", "Gemm", "Conv"}


def attention_translations(opset: int | None) -> dict[Any, Any]:
    if opset and opset >= _ATTENTION_OPSET:
        return {}
    return {torch.ops.aten.scaled_dot_product_attention.default: _attention}


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    output = aten_scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    if attn_mask is None or not _is_given(attn_mask):
        return output
    op: Any = opset18
    is_boolean = attn_mask.dtype == onnx_ir.DataType.BOOL
    mask = op.Cast(attn_mask, to=query.dtype) if is_boolean else attn_mask
    highest = op.ReduceMax(mask, op.Constant(value_ints=[-1]))
    if missing := 4 - len(attn_mask.shape):
        highest = op.Unsqueeze(highest, op.Constant(value_ints=[*range(missing)]))
    # Models swap these axes next, so the transposes cancel.
    output, highest = (op.Transpose(each, perm=_SWAP_HEADS) for each in (output, highest))
    if is_boolean:
        return op.Transpose(op.Mul(output, highest), perm=_SWAP_HEADS)
    zero, hidden = (op.Constant(value=onnx_ir.tensor(x, query.dtype)) for x in (0.0, -torch.inf))
    return op.Transpose(op.Where(op.Greater(highest, hidden), output, zero), perm=_SWAP_HEADS)


def _is_given(mask: onnx_ir.Value) -> bool:
    """Whether the caller's values decide the mask. One made from sizes or weights hides no row."""
    waiting, seen = [mask], {mask}
    for value in waiting:
        if (node := value.producer()) is None:
            if (value.name or "").startswith("tensors"):  # the argument of the exported module
                return True
        elif node.op_type not in _NOT_OF_A_MASK:
            waiting += (new := {each for each in node.inputs if each is not None} - seen)
            seen |= new
    return False
