"""Storing a tied matrix once, such as an embedding table that is also the output layer.

Constant folding gives the output layer a transposed copy of the table. Here the table is computed
from that copy instead, by nodes that the runtime folds when it opens the file.
"""

import numpy as np
import onnx
import torch
from onnx import GraphProto

from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter, Weight
from secateurs._runtimes.onnxruntime.quantize.layers import FileLayer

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


def store_once(graph: GraphProto, ties: Ties) -> None:
    """Compute each tied table that the file still stores from its layer's float or int8 weight."""
    write, stored = ConstantWriter(graph, "tied"), {each.name for each in graph.initializer}
    for layer, tables in ties.items():
        for table in (each.weight for each in tables if each.weight.name in stored):
            rows = write(
                "Transpose", _in_float(write, layer.weight, stored), perm=layer.weight.axes
            )
            write("Reshape", rows, list(table.values.shape), output=table.name)
    write.finish()


def _in_float(write: ConstantWriter, weight: Weight, stored: set[str]) -> str:
    """Dequantize a weight from the tensors that ONNX Runtime's quantizer left, if it took it."""
    if (codes := f"{weight.name}_quantized") not in stored:
        return weight.name
    per_output = np.where(np.arange(weight.values.ndim) == weight.axes[0], -1, 1).tolist()
    scales = write("Reshape", f"{weight.name}_scale", per_output)
    # The runtime would run a DequantizeLinear in every call.
    return write("Mul", write("Cast", codes, to=onnx.TensorProto.FLOAT), scales)
