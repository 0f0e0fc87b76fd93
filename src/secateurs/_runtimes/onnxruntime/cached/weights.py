"""Giving the traced graphs their matrices, which all lie in one file of external data."""

import copy
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
import onnx
import torch
from onnx import GraphProto, TensorProto, helper
from torch import nn

from secateurs._data.decoders import matrix_of
from secateurs._fit.weight_types import WeightType
from secateurs._runtimes.generation import Weights
from secateurs._runtimes.onnxruntime.cached.operators import DOMAIN, LOOKUP
from secateurs._runtimes.onnxruntime.quantize.blocks import StoredMatrix, block_type, stored_arrays
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter

DATA_FILE = "model.onnx.data"
FLOAT = WeightType("float32", 32)
TYPES = tuple(block_type(bits, block) for bits in (4, 8) for block in (128, 64, 32))
_ALIGNMENT = 64


class DataFile:
    """Writes each matrix when a graph first needs it, so that a tied one is stored once."""

    def __init__(self, stream: BinaryIO, layers: Mapping[str, nn.Module], weights: Weights) -> None:
        self._stream, self._layers, self._weights = stream, layers, weights
        self._stored: dict[str, tuple[WeightType, list[TensorProto]]] = {}

    def filled(self, traced: onnx.ModelProto, tables: set[str]) -> onnx.ModelProto:
        """Replace the nodes that name a weight. `tables` are those that some graph looks up."""
        graph = (model := copy.deepcopy(traced)).graph
        write = ConstantWriter(graph, "weights")
        for node in (each for each in write.rewriting() if each.domain == DOMAIN):
            key, x, output = node.attribute[0].s.decode(), node.input[0], node.output[0]
            kind, names = self._initializers(graph, key, key in tables)
            stored = StoredMatrix(write, names, kind, *matrix_of(self._layers[key]).shape)
            if kind is FLOAT and node.op_type == LOOKUP:
                write("Gather", names[0], x, output=output)
            elif kind is FLOAT:  # The runtime transposes a table once, as it opens the file.
                matrix = write("Transpose", names[0]) if key in tables else names[0]
                write("MatMul", x, matrix, output=output)
            elif node.op_type == LOOKUP:
                stored.look_up(x, output)
            else:
                stored.multiply(node, rounds_inputs=True)
        return model

    def _initializers(
        self, graph: GraphProto, key: str, is_table: bool
    ) -> tuple[WeightType, list[str]]:
        if key not in self._stored:
            rounded, matrix = self._weights(key), matrix_of(self._layers[key])
            arrays = stored_arrays(rounded) if rounded else [_floats(matrix, is_table)]
            tensors = [self._written(f"{key}.{n}", each) for n, each in enumerate(arrays)]
            self._stored[key] = rounded.type if rounded else FLOAT, tensors
        kind, tensors = self._stored[key]
        if all(each.name != tensors[0].name for each in graph.initializer):
            graph.initializer.extend(tensors)
        return kind, [each.name for each in tensors]

    def _written(self, name: str, array: np.ndarray) -> TensorProto:
        self._stream.write(bytes(-self._stream.tell() % _ALIGNMENT))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(
            name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL
        )
        place = {"location": DATA_FILE, "offset": self._stream.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._stream.write(array.data)
        return tensor


def _floats(matrix: torch.Tensor, is_table: bool) -> np.ndarray:
    return (matrix if is_table else matrix.T).to("cpu", torch.float32).contiguous().numpy()
