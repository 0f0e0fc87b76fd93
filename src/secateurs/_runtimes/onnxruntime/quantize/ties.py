"""Storing a tied matrix once, such as an embedding table that is also the output layer.

Constant folding gives the output layer a transposed copy of the table. Here the table is computed
from that copy instead, by nodes that the runtime folds when it opens the file.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch

from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, replace_value
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer
from secateurs._runtimes.onnxruntime.quantize.weights import Weight

Ties = dict[FileLayer, list[FileLayer]]


def find_ties(layers: list[FileLayer]) -> Ties:
    """Map each layer whose weight must be stored to the tables that hold the same matrix."""
    ties: Ties = {}
    for layer in sorted(layers, key=lambda each: not each.weight.nodes):
        own = layer.weight
        alike = (each for each in ties if not own.nodes and each.weight.rows == own.rows)
        if stored := next((x for x in alike if torch.equal(x.weight.matrix, own.matrix)), None):
            ties[stored].append(layer)
        else:
            ties[layer] = []
    return ties


def store_once(graph: ir.Graph, ties: Ties) -> None:
    """Compute each tied table that the file still stores from its layer's float or int8 weight."""
    write, stored = GraphWriter(graph, "tied"), graph.initializers
    for layer, tables in ties.items():
        for table in (each.weight for each in tables if each.weight.name in stored):
            rows = write(
                "Transpose", _in_float(write, layer.weight, stored), perm=layer.weight.axes
            )
            replace_value(stored[table.name], write("Reshape", rows, list(table.values.shape)))


def _in_float(write: GraphWriter, weight: Weight, stored: Mapping[str, ir.Value]) -> ir.Value:
    """Both int8 quantizers give a weight's codes and scales these names."""
    if not (codes := stored.get(f"{weight.name}_quantized")):
        return stored[weight.name]
    per_output = np.where(np.arange(weight.values.ndim) == weight.axes[0], -1, 1).tolist()
    scales = write("Reshape", stored[f"{weight.name}_scale"], per_output)
    # The runtime would run a DequantizeLinear in every call.
    return write("Mul", write("Cast", codes, to=ir.DataType.FLOAT.value), scales)
