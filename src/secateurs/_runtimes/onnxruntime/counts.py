"""Counting an ONNX file's bytes, parameters and multiply-adds."""

import math
from pathlib import Path

import onnx
from onnx import TensorProto, shape_inference

_LARGEST_SHAPE = 64  # Shape inference needs the values of tensors up to this size.
_INDICES = (TensorProto.INT64, TensorProto.BOOL)
# For each kind of convolution, the position of the weight among its inputs.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3, "ConvTranspose": 1}
_MATMULS = ("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul")
_UNCOUNTED = ("LSTM", "GRU", "RNN", "Einsum", "Attention", "If", "Loop", "Scan")


def onnx_counts(file: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, float | None]:
    """Return `size_mb`, `params` and `macs` at these input shapes, with None where unknown."""
    model = onnx.load(file, "protobuf", load_external_data=False)
    graph = model.graph
    constants = [
        a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.t.dims
    ]
    tensors = [*graph.initializer, *constants]
    external = {e.value for t in tensors for e in t.external_data if e.key == "location"}
    size = sum(each.stat().st_size for each in [file, *(file.parent / name for name in external)])
    is_standard = not any(node.domain not in ("", "ai.onnx") for node in graph.node)
    params = sum(math.prod(t.dims) for t in tensors if t.dims and t.data_type not in _INDICES)
    return {
        "size_mb": size / 1e6,
        "params": params if is_standard else None,
        "macs": _macs(model, shapes) if is_standard else None,
    }


def _macs(model: onnx.ModelProto, inputs: dict[str, tuple[int, ...]]) -> int | None:
    graph = model.graph
    if any(node.op_type in _UNCOUNTED for node in graph.node):
        return None
    shapes = {tensor.name: tuple(tensor.dims) for tensor in graph.initializer} | inputs
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_SHAPE:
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
    if node.op_type in _MATMULS:
        is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
        return math.prod(shapes[node.output[0]]) * shapes[node.input[0]][0 if is_transposed else -1]
    return 0
