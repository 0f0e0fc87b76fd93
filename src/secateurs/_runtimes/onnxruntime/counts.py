"""The size of an ONNX file, and its parameters and multiply-adds."""

import math
from pathlib import Path

import onnx
from onnx import TensorProto, shape_inference

_SMALL = 64  # entries of a tensor that may be a shape, whose values inference needs
_INDICES = (TensorProto.INT64, TensorProto.BOOL)
# For each product, the input that is its second factor.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_UNCOUNTED = ("LSTM", "GRU", "RNN", "Einsum", "Attention", "If", "Loop", "Scan")


def onnx_counts(file: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, float | None]:
    """`macs` is for a call with inputs of these shapes, and None if the graph hides any."""
    model = onnx.load(file, "protobuf", load_external_data=False)
    graph = model.graph
    constants = [
        a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.t.dims
    ]
    tensors = [*graph.initializer, *constants]
    beside = {e.value for t in tensors for e in t.external_data if e.key == "location"}
    size = sum(each.stat().st_size for each in [file, *(file.parent / name for name in beside)])
    is_plain = not any(node.domain not in ("", "ai.onnx") for node in graph.node)
    params = sum(math.prod(t.dims) for t in tensors if t.dims and t.data_type not in _INDICES)
    return {
        "size_mb": size / 1e6,
        "params": params if is_plain else None,
        "macs": _macs(model, shapes) if is_plain else None,
    }


def _macs(model: onnx.ModelProto, inputs: dict[str, tuple[int, ...]]) -> int | None:
    graph = model.graph
    if any(node.op_type in _UNCOUNTED for node in graph.node):
        return None
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer} | inputs
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _SMALL:
            tensor.ClearField("raw_data")
    for value in graph.input:
        for dim, length in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=False):
            dim.dim_value = length
    graph.ClearField("value_info")
    for value in graph.output:
        value.type.tensor_type.ClearField("shape")
    inferred = shape_inference.infer_shapes(model, data_prop=True).graph
    for value in (*inferred.value_info, *inferred.output):
        kind = value.type.tensor_type
        if kind.HasField("shape") and all(dim.HasField("dim_value") for dim in kind.shape.dim):
            shapes[value.name] = tuple(dim.dim_value for dim in kind.shape.dim)
    try:
        return sum(_node_macs(node, shapes) for node in graph.node)
    except KeyError:
        return None


def _node_macs(node: onnx.NodeProto, shapes: dict[str, tuple[int, ...]]) -> int:
    if node.op_type in _CONVOLUTIONS:
        weight = shapes[node.input[_CONVOLUTIONS[node.op_type]]]
        positions = node.input[0] if node.op_type == "ConvTranspose" else node.output[0]
        return math.prod(shapes[positions]) * math.prod(weight[1:])
    if node.op_type in _PRODUCTS:
        is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
        return math.prod(shapes[node.output[0]]) * shapes[node.input[0]][0 if is_transposed else -1]
    return 0
