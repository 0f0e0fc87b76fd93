"""Finding the weights of an ONNX graph that can be quantized."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from secateurs._runtimes.onnxruntime.quantize.editing import (
    add_constant,
    array_of,
    is_inner,
    stored_shape,
)

_SMALLEST_TABLE, _LARGE_TABLE = 1024, 2**20
_LARGEST_VALUE = 1e4  # a constant with larger values is a mask


@dataclass(frozen=True, eq=False)
class Weight:
    """An initializer that can be quantized, with its view as (groups, outputs, columns)."""

    name: str
    values: Tensor
    axes: tuple[int, ...]  # in the order of the matrix form
    rows: tuple[int, int]  # groups and outputs
    nodes: Sequence[ir.Node]  # the convolutions or matrix products that apply it
    is_looked_up: bool = False  # whether it is a table of which only Gathers read rows

    @property
    def is_large_lookup(self) -> bool:
        """Whether unpacking all of it, as the file is opened, would take much time and memory."""
        return self.is_looked_up and self.values.numel() >= _LARGE_TABLE

    @property
    def matrix(self) -> Tensor:
        return self.values.permute(self.axes).reshape(*self.rows, -1)

    @property
    def is_convolution(self) -> bool:
        return any(node.op_type == "Conv" for node in self.nodes)

    @property
    def kernel_size(self) -> int:
        return math.prod(self.values.shape[2:]) if self.nodes else 1

    def shaped(self, matrix: Tensor) -> np.ndarray:
        """Give a matrix the initializer's own layout."""
        permuted = matrix.reshape(self.values.permute(self.axes).shape)
        return permuted.permute(*np.argsort(self.axes)).contiguous().numpy()


def find_weights(graph: ir.Graph, parameters: Sequence[Tensor]) -> list[Weight]:
    """Each shares its memory with the graph, and with any equal one of a module's `parameters`."""
    weights = []
    for name, value in graph.initializers.items():
        if value.const_value.dtype != ir.DataType.FLOAT or len(shape := stored_shape(value)) < 2:
            continue
        values, nodes = _shared(array_of(value), parameters), value.consumers()
        value.const_value = ir.Tensor(values.numpy())
        uses = {(node.op_type, place) for node, place in value.uses()} if is_inner(value) else set()
        axes = tuple(range(len(shape)))
        if uses == {("Conv", 1)}:
            groups = nodes[0].attributes.get_int("group", 1)
            rows = groups, shape[0] // groups
            weights.append(Weight(name, values, (0, *axes[2:], 1), rows, nodes))
        elif uses == {("MatMul", 1)} and len(shape) == 2:
            weights.append(Weight(name, values, (1, 0), (1, shape[1]), nodes))
        elif values.numel() >= _SMALLEST_TABLE and values.norm(torch.inf) < _LARGEST_VALUE:
            rows = 1, values.numel() // shape[-1] if shape[-1] >= 16 else shape[0]
            is_looked_up = len(shape) == 2 and rows[1] == shape[0] and is_only_looked_up(value)
            weights.append(Weight(name, values, axes, rows, (), is_looked_up))
    return weights


def is_only_looked_up(table: ir.Value) -> bool:
    return is_inner(table) and all(
        node.op_type == "Gather" and not node.attributes.get_int("axis")
        for node in table.consumers()
    )


def _shared(array: np.ndarray, parameters: Sequence[Tensor]) -> Tensor:
    for each in (x.detach() for x in parameters if x.shape == array.shape):
        is_comparable = each.is_cpu and each.dtype == torch.float32 and each.is_contiguous()
        if is_comparable and all(map(np.array_equal, each.numpy(), array)):
            return each
    return torch.from_numpy(np.require(array, requirements="W"))


def shift_outputs(layer: ir.Node, shift: Tensor) -> None:
    """Add to the bias of a convolution or a product, if it has one."""
    node, places = layer, range(2, len(layer.inputs))
    if layer.op_type == "MatMul" and not places:
        after = layer.outputs[0].consumers()
        if [each.op_type for each in after] != ["Add"] or not is_inner(layer.outputs[0]):
            return
        node, places = after[0], range(2)
    for place in places:
        if stored_shape(bias := node.inputs[place]) == (len(shift),):
            # Under a new name, since layers with equal biases share them.
            name, values = f"{layer.name}_shifted_bias", array_of(bias) + shift.numpy()
            node.replace_input_with(place, add_constant(layer.graph, name, values))
