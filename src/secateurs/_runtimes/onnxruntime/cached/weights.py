"""Giving the traced graphs their matrices, which all lie in one file of external data."""

import copy
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import onnx
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper
from torch import Tensor, nn

from secateurs._data.decoders import matrix_of
from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._graph.onnx.protos import replace_all
from secateurs._runtimes.generation import Weights
from secateurs._runtimes.onnxruntime.cached.operators import DOMAIN, LOOKUP
from secateurs._runtimes.onnxruntime.quantize.graph import ConstantWriter
from secateurs._runtimes.onnxruntime.quantize.packing import as_bytes, as_numbers

DATA_FILE = "model.onnx.data"
FLOAT = WeightType("float32", 32)
TYPES = tuple(
    WeightType(
        f"int{bits}/{block}", bits + (16 + bits) / block, tuple(range(2**bits)), block, "zero point"
    )
    for bits in (4, 8)
    for block in (128, 64, 32)
)
_ALIGNMENT = 64
_IN_INT8 = 4  # MatMulNBits' accuracy level at which it rounds each block of its input to 8 bits


class DataFile:
    """Writes each matrix when a graph first needs it, so that a tied one is stored once."""

    def __init__(self, stream: BinaryIO, layers: Mapping[str, nn.Module], weights: Weights) -> None:
        self._stream, self._layers, self._weights = stream, layers, weights
        self._stored: dict[str, tuple[WeightType, list[TensorProto]]] = {}

    def filled(self, traced: onnx.ModelProto, tables: set[str]) -> onnx.ModelProto:
        """Replace the nodes that name a weight. `tables` are those that some graph looks up."""
        graph = (model := copy.deepcopy(traced)).graph
        write, nodes = ConstantWriter(graph, "weights"), list[NodeProto]()
        for node in graph.node:
            if node.domain != DOMAIN:
                nodes.append(node)
                continue
            key = node.attribute[0].s.decode()
            kind, names = self._initializers(graph, key, key in tables)
            shape = matrix_of(self._layers[key]).shape
            if node.op_type == LOOKUP:
                _lookup(write, node, kind, names, shape[1])
            else:
                _product(write, node, kind, names, shape, key in tables)
            nodes += write.take_nodes()
        replace_all(graph.node, nodes)
        return model

    def _initializers(
        self, graph: GraphProto, key: str, is_table: bool
    ) -> tuple[WeightType, list[str]]:
        if key not in self._stored:
            rounded, matrix = self._weights(key), matrix_of(self._layers[key])
            arrays = _arrays(rounded) if rounded else [_floats(matrix if is_table else matrix.T)]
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


def _floats(matrix: Tensor) -> np.ndarray:
    return matrix.to("cpu", torch.float32).contiguous().numpy()


def _bits(kind: WeightType) -> int:
    return len(kind.levels).bit_length() - 1


def _arrays(matrix: Rounded) -> list[np.ndarray]:
    """Return the codes, the steps and the zero points, as MatMulNBits lays them out."""
    codes, bits = matrix.codes.unflatten(1, (-1, matrix.type.block)), _bits(matrix.type)
    steps = matrix.scales.step.half().contiguous().numpy()
    return [as_bytes(codes[None], bits), steps, as_bytes(-matrix.scales.offset[None], bits)]


def _product(
    write: ConstantWriter,
    node: NodeProto,
    kind: WeightType,
    names: list[str],
    shape: torch.Size,
    is_table: bool,
) -> None:
    if kind is FLOAT:  # The runtime transposes a table once, as it opens the file.
        matrix = write("Transpose", names[0]) if is_table else names[0]
        write("MatMul", node.input[0], matrix, output=node.output[0])
        return
    attributes: dict[str, Any] = {
        "N": shape[0],
        "K": shape[1],
        "bits": _bits(kind),
        "block_size": kind.block,
    }
    attributes |= {"accuracy_level": _IN_INT8, "domain": "com.microsoft"}
    inputs = node.input[0], names[0], write("Cast", names[1], to=TensorProto.FLOAT), names[2]
    write("MatMulNBits", *inputs, output=node.output[0], **attributes)


def _lookup(
    write: ConstantWriter, node: NodeProto, kind: WeightType, names: list[str], width: int
) -> None:
    if kind is FLOAT:
        write("Gather", names[0], node.input[0], output=node.output[0])
        return
    codes, steps, zeros = (
        write("Cast", write("Gather", each, node.input[0]), to=TensorProto.FLOAT) for each in names
    )
    codes, zeros = (
        as_numbers(write, write("Unsqueeze", x, [-1]), _bits(kind)) for x in (codes, zeros)
    )
    zeros = write("Slice", write("Reshape", zeros, [0, 0, -1, 1]), [0], [width // kind.block], [2])
    levels = write("Sub", write("Reshape", codes, [0, 0, -1, kind.block]), zeros)
    rows = write("Mul", levels, write("Unsqueeze", steps, [-1]))
    write("Reshape", rows, [0, 0, width], output=node.output[0])
