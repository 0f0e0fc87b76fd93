"""Saving and sizing models beyond protobuf's limit of 2 GB, whose weights need a second file."""

import copy
import math
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto

_LARGEST_SINGLE_FILE = 1536 * 2**20  # as in torch's exporter


def is_large(model: ModelProto) -> bool:
    return sum(map(_bytes_of, model.graph.initializer)) > _LARGEST_SINGLE_FILE


def save_model(model: ModelProto, file: Path) -> None:
    if is_large(model):  # Saving takes the weights out of the model that it is given.
        onnx.save(
            copy.deepcopy(model), file, save_as_external_data=True, location=f"{file.name}.data"
        )
    else:
        onnx.save(model, file)


def byte_size(model: ModelProto) -> int:
    if not is_large(model):
        return model.ByteSize()
    graph = model.graph
    parts = (*graph.node, *graph.input, *graph.output, *graph.value_info)
    return sum(map(_bytes_of, graph.initializer)) + sum(each.ByteSize() for each in parts)


def _bytes_of(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
