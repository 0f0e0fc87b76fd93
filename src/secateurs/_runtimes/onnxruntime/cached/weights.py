"""Giving the traced graphs their matrices, which all lie in one file of external data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from secateurs._data.decoders import matrix_of
from secateurs._fit.weight_types import WeightType
from secateurs._runtimes.generation import Weights
from secateurs._runtimes.onnxruntime.cached.operators import DOMAIN, LOOKUP
from secateurs._runtimes.onnxruntime.quantize.blocks import StoredMatrix, block_type, stored_arrays
from secateurs._runtimes.onnxruntime.quantize.editing import GraphWriter, replace_value, tidy

DATA_FILE = "model.onnx.data"
FLOAT = WeightType("float32", 32)
# A few of a table's rows cause most of its loss, so in 4 bits those get 4 more.
TYPES = tuple(
    replace(block_type(bits, block), rounds_inputs=True, remainder_share=(bits == 4) / 16)
    for bits in (4, 8)
    for block in (128, 64, 32)
)
_ALIGNMENT = 64


class DataFile:
    """Writes each matrix when a graph first needs it, so that a tied one is stored once."""

    def __init__(self, stream: BinaryIO, layers: Mapping[str, nn.Module], weights: Weights) -> None:
        self._stream, self._layers, self._weights = stream, layers, weights
        self._stored: dict[str, tuple[WeightType, list[ir.ExternalTensor]]] = {}

    def filled(self, traced: ir.Model, tables: set[str]) -> ir.Model:
        """Replace the nodes that name a weight. `tables` are those that some graph looks up."""
        graph = (model := traced.clone()).graph
        write = GraphWriter(graph, "weights")
        for node in [each for each in graph if each.domain == DOMAIN]:
            key, x = weight_of(node), node.inputs[0]
            kind, arrays = self._initializers(graph, key, key in tables)
            stored = StoredMatrix(write, arrays[:3], kind, *matrix_of(self._layers[key]).shape)
            if node.op_type == LOOKUP:
                y = write("Gather", arrays[0], x) if kind is FLOAT else stored.look_up(x)
            elif kind is FLOAT:  # The runtime transposes a table once, as it opens the file.
                y = write(
                    "MatMul", x, write("Transpose", arrays[0]) if key in tables else arrays[0]
                )
            else:
                y = stored.multiply(x, rounds_inputs=True)
            if arrays[3:]:
                rest = replace(stored, arrays=arrays[4:], rows=kind.remainder_rows(stored.rows))
                if node.op_type == LOOKUP:
                    y = write("Add", y, _looked_up(rest, arrays[3], stored.rows, x))
                else:
                    y = _added_at(write, y, arrays[3], rest.multiply(x, rounds_inputs=True))
            replace_value(node.outputs[0], y)
        return tidy(model)

    def _initializers(
        self, graph: ir.Graph, key: str, is_table: bool
    ) -> tuple[WeightType, list[ir.Value]]:
        if key not in self._stored:
            rounded, matrix = self._weights(key), matrix_of(self._layers[key])
            arrays = stored_arrays(rounded) if rounded else [_floats(matrix, is_table)]
            if rest := rounded and rounded.remainder:
                arrays += [rest.rows.int().numpy(), *stored_arrays(rest.matrix)]
            tensors = [self._written(f"{key}.{n}", each) for n, each in enumerate(arrays)]
            self._stored[key] = rounded.type if rounded else FLOAT, tensors
        kind, tensors = self._stored[key]
        for each in (x for x in tensors if x.name not in graph.initializers):
            graph.register_initializer(ir.val(each.name, const_value=each))
        return kind, [graph.initializers[each.name] for each in tensors]

    def _written(self, name: str, array: np.ndarray) -> ir.ExternalTensor:
        self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
        place, kind = self._stream.tell(), ir.DataType.from_numpy(array.dtype)
        self._stream.write(array.data)
        shape = ir.Shape(array.shape)
        return ir.ExternalTensor(DATA_FILE, place, array.nbytes, kind, shape=shape, name=name)


def _looked_up(remainder: StoredMatrix, rows: ir.Value, tokens: int, ids: ir.Value) -> ir.Value:
    """Return the remainder of each token's row, or zeros. `rows` are those that have one."""
    write = remainder.write
    counted = write("Range", *np.array([0, remainder.rows, 1], np.int64))
    by_token = write("ScatterElements", write("Expand", [-1], [tokens]), rows, counted)
    places = write("Gather", by_token, ids)
    has_one = write("Unsqueeze", write("GreaterOrEqual", places, np.int64(0)), [-1])
    return write("Where", has_one, remainder.look_up(places), np.float32(0))


def _added_at(write: GraphWriter, logits: ir.Value, places: ir.Value, more: ir.Value) -> ir.Value:
    places = write("Expand", places, write("Shape", more))
    return write("ScatterElements", logits, places, more, axis=-1, reduction="add")


def weight_of(node: ir.Node) -> str:
    """Return the key of the matrix that one of our own operators names."""
    (attribute,) = node.attributes.values()
    return attribute.as_string()


def _floats(matrix: torch.Tensor, is_table: bool) -> np.ndarray:
    return (matrix if is_table else matrix.T).to("cpu", torch.float32).contiguous().numpy()
