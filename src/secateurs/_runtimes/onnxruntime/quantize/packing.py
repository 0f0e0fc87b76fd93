"""Replacing a graph's weights by blocks of small integers.

A 4-bit matrix product becomes a `MatMulNBits`, and of a large table a call unpacks only its own
rows. Any other weight is unpacked by plain operators, which the runtime folds as it opens the file.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from secateurs._fit.weight_types import WeightType
from secateurs._runtimes.onnxruntime.quantize.blocks import StoredMatrix, code_bits, stored_arrays
from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, replace_value
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.ties import Ties
from secateurs._runtimes.onnxruntime.quantize.weights import is_only_looked_up, shift_outputs

_ROWS_AT_ONCE = 8192


def pack(graph: ir.Graph, types: Mapping[FileLayer, WeightType], ties: Ties, fast: bool) -> None:
    """Store each weight in its type. With `fast`, 4-bit products round their inputs to 8 bits."""
    write = GraphWriter(graph, "packed")
    for layer, kind in types.items():
        weight, tables = layer.weight, [each.weight for each in ties.get(layer, [])]
        value = graph.initializers[weight.name]
        if weight.is_large_lookup and is_only_looked_up(value) and not tables:
            _pack_lookups(write, value, layer, kind)
            continue
        # Errors that cancel in a product would not cancel in a row that is looked up.
        rounded = layer.nearest(kind) if tables or code_bits(kind) > 4 else layer.rounded(kind)
        for node in value.consumers() if layer.statistics else ():
            shift_outputs(node, layer.mean_effect(weight.matrix - rounded.values()))
        arrays = [*map(write.constant, stored_arrays(rounded))]
        stored = StoredMatrix(write, arrays, kind, *rounded.codes.flatten(0, 1).shape)
        if code_bits(kind) == 4 and weight.nodes and not weight.is_convolution:
            for node in value.consumers():
                replace_value(node.outputs[0], stored.multiply(node.inputs[0], fast))
        else:
            tables = [weight, *tables]
        for each in tables:
            values = write("Reshape", stored.unpack(), list(each.values.permute(each.axes).shape))
            values = write("Transpose", values, perm=np.argsort(each.axes).tolist())
            replace_value(graph.initializers[each.name], values)


def _pack_lookups(write: GraphWriter, value: ir.Value, table: FileLayer, kind: WeightType) -> None:
    values = table.weight.values
    parts = [stored_arrays(table.with_rows(x).nearest(kind)) for x in values.split(_ROWS_AT_ONCE)]
    arrays = [write.constant(np.concatenate(each)) for each in zip(*parts, strict=True)]
    stored = StoredMatrix(write, arrays, kind, *values.shape)
    for node in value.consumers():
        replace_value(node.outputs[0], stored.look_up(node.inputs[1]))
