"""Replacing a graph's weights by blocks of small integers.

A 4-bit matrix product becomes a `MatMulNBits`, and of a large table a call unpacks only its own
rows. Any other weight is unpacked by plain operators, which the runtime folds as it opens the file.
"""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto

from secateurs._fit.weight_types import WeightType
from secateurs._runtimes.onnxruntime.quantize.blocks import StoredMatrix, code_bits, stored_arrays
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter, shift_outputs
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.ties import Ties

_ROWS_AT_ONCE = 8192


def pack(graph: GraphProto, types: Mapping[FileLayer, WeightType], ties: Ties, fast: bool) -> None:
    """Store each weight in its type. With `fast`, 4-bit products round their inputs to 8 bits."""
    write, products = ConstantWriter(graph, "packed"), dict[str, StoredMatrix]()
    for layer, kind in types.items():
        weight, tables = layer.weight, [each.weight for each in ties.get(layer, [])]
        # Errors that cancel in a product would not cancel in a row that is looked up.
        rounded = layer.nearest(kind) if tables or code_bits(kind) > 4 else layer.rounded(kind)
        for node in weight.nodes if layer.statistics else ():
            shift_outputs(graph, node.name, layer.mean_effect(weight.matrix - rounded.values()))
        names = [*map(write.constant, stored_arrays(rounded))]
        stored = StoredMatrix(write, names, kind, *rounded.codes.flatten(0, 1).shape)
        if code_bits(kind) == 4 and weight.nodes and not weight.is_convolution:
            products |= {node.name: stored for node in weight.nodes}
        else:
            tables = [weight, *tables]
        for each in tables:
            values = write("Reshape", stored.unpack(), list(each.values.permute(each.axes).shape))
            write("Transpose", values, output=each.name, perm=np.argsort(each.axes).tolist())
    write.finish()
    for node in write.rewriting():
        if node.name in products:
            products[node.name].multiply(node, fast)


def pack_lookups(graph: GraphProto, table: FileLayer, kind: WeightType) -> None:
    """Replace every Gather from a large table, which the graph does not hold."""
    name, values = table.weight.name, table.weight.values
    write = ConstantWriter(graph, f"{name}_rows")
    parts = [stored_arrays(table.with_rows(x).nearest(kind)) for x in values.split(_ROWS_AT_ONCE)]
    names = [write.constant(np.concatenate(each)) for each in zip(*parts, strict=True)]
    for node in write.rewriting():
        if node.input[:1] == [name]:
            StoredMatrix(write, names, kind, *values.shape).look_up(node.input[1], node.output[0])
